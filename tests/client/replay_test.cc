// Replay buffers and streams of batches through the C++ SDK.

#include <future>

#include "tests/support/test_server.h"

namespace tdserve {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TensorDict Steps(int64_t first, int64_t count) {
  const at::Tensor step = Counting({count}).add(first);
  return Dict({{"step", step}, {"episode", step.remainder(2)}}, {count});
}

class Replays : public ServerTest {
 protected:
  // Returns once the call is waiting in the server.
  template <typename Call>
  auto Blocked(Call call) const {
    auto future = std::async(std::launch::async, call);
    EXPECT_TRUE(Eventually([&] { return client().GetStatus().value().waiter_count == 1; }));
    return future;
  }
};
ON_EACH_DEVICE(Replays);

TEST_P(Replays, SlicesComeWithTheirIdsAndProbabilities) {
  const RemoteReplay replay =
      client().OpenReplay("buffer", {.max_rows = 6, .episode = "episode"}).value();
  ASSERT_OK(replay.Append(Steps(0, 8), {.priorities = {0}}));
  EXPECT_EQ(replay.UpdatePriorities({1, 3, 7}, {2}).value().skipped_count, 1);
  const ReplaySample sample = replay.Sample(1, {.slice_len = 3, .select = {{"step"}}}).value();
  EXPECT_SAME(sample.rows, Dict({{"step", Longs({3, 5, 7}).view({1, 3})}}, {1, 3}));
  EXPECT_THAT(sample.ids, ElementsAre(3, 5, 7));
  EXPECT_THAT(sample.probabilities, ElementsAre(1));
  EXPECT_EQ(sample.row_count, 6);
  EXPECT_EQ(replay.Sample(4).value().min_probability, 0.5);
  EXPECT_EQ(replay.Counts().value().sampled, 7);
}

TEST_P(Replays, EachSideWaitsForTheOtherAndSaysSo) {
  const RemoteReplay replay =
      client()
          .OpenReplay("buffer",
                      {.max_rows = 100, .min_rows = 4, .samples_per_insert = 2, .slack = 3})
          .value();
  EXPECT_THAT(replay.Sample(1, {.timeout = {}}).status().message(),
              HasSubstr("waited for appends: it has 0 rows, and min_rows is 4"));
  auto first = Blocked([&] { return replay.Sample(9); });
  ASSERT_OK(replay.Append(Steps(0, 4)));
  ASSERT_OK(first.get());
  EXPECT_THAT(replay.Sample(1, {.timeout = {}}).status().message(),
              HasSubstr("samples are 9 rows ahead"));
  ASSERT_OK(replay.Append(Steps(4, 10)));
  EXPECT_THAT(replay.Append(Steps(14, 1), {.timeout = {}}).status().message(),
              HasSubstr("waited for samples: they are 11 rows behind"));
  auto append = Blocked([&] { return replay.Append(Steps(14, 1)); });
  EXPECT_EQ(replay.Counts().value().waiting_appends, 1);
  ASSERT_OK(replay.Sample(8));
  EXPECT_EQ(append.get().value().first_row_id, 14);
}

TEST_P(Replays, ASampleWithNothingToDrawLetsAWaitingAppendGo) {
  const RemoteReplay replay =
      client()
          .OpenReplay("buffer",
                      {.max_rows = 100, .episode = "episode", .samples_per_insert = 1, .slack = 0})
          .value();
  ASSERT_OK(replay.Append(Steps(0, 4)));
  auto append = Blocked([&] { return replay.Append(Steps(4, 1)); });
  EXPECT_THAT(replay.Sample(1, {.slice_len = 3}).value().ids, ElementsAre(0, 2, 4));
  EXPECT_OK(append.get());
}

TEST_P(Replays, ReplacingOrDeletingTheNameEndsASampleThatWaits) {
  const RemoteReplay replay = client().OpenReplay("buffer", {.max_rows = 9}).value();
  auto replaced = Blocked([&] { return replay.Sample(1); });
  Put(Steps(0, 2), "buffer");
  EXPECT_ERROR(replaced.get(), kWrongType, "not a replay buffer");
  ASSERT_OK(client().OpenReplay("buffer", {.max_rows = 9, .min_rows = 3}));
  auto deleted = Blocked([&] { return replay.Sample(1); });
  ASSERT_OK(client().Delete("buffer"));
  EXPECT_ERROR(deleted.get(), kNameNotFound, "buffer");
}

TEST_P(Replays, DestroyingAStreamCancelsItsWait) {
  const RemoteReplay replay =
      client().OpenReplay("buffer", {.max_rows = 9, .samples_per_insert = 4, .slack = 0}).value();
  ASSERT_OK(replay.Append(Steps(0, 2)));
  {
    BatchStream<ReplaySample> stream = replay.Batches(5);
    EXPECT_EQ(stream.Next().value().value_or(ReplaySample()).ids.size(), 5);
    EXPECT_TRUE(Eventually([&] { return replay.Counts().value().waiting_samples == 1; }));
  }
  EXPECT_TRUE(Eventually([&] { return replay.Counts().value().waiting_samples == 0; }));
}

TEST_P(Replays, RanksGoOnceThroughOneVersionOfAnyHandle) {
  std::vector<int64_t> seen;
  for (const int64_t rank : {0, 1}) {
    const RemoteTensorDict td = Put(Steps(0, 11));
    auto stream =
        BatchesOf(td.Select({"step"}), 4,
                  {.shuffle_seed = 7, .part = {rank, 2}, .prefetch = static_cast<int>(rank)})
            .value();
    Put(Steps(100, 1));
    while (const std::optional<TensorDict> batch = stream.Next().value()) {
      const at::Tensor steps = batch->GetTensor("step").value();
      seen.insert(seen.end(), steps.const_data_ptr<int64_t>(),
                  steps.const_data_ptr<int64_t>() + steps.numel());
    }
  }
  EXPECT_FALSE(std::ranges::is_sorted(seen));
  std::ranges::sort(seen);
  EXPECT_SAME(Longs(seen), Counting({11}));
}

}  // namespace
}  // namespace tdserve
