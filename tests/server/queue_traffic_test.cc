// What a queue's calls cost on the device, from the simulated device's counters.

#include "tests/support/test_server.h"

namespace tdserve {
namespace {

// The rows of a group are `groups` apart, so no two of them are neighbours.
TensorDict Rollouts(int64_t first, int64_t count, int64_t groups) {
  const at::Tensor uid = Counting({count}).add(first);
  std::vector<std::vector<int64_t>> tokens;
  for (int64_t row = first; row < first + count; ++row) tokens.emplace_back(1 + (row % 5), row);
  return Dict({{"uid", uid},
               {"prompt", uid.remainder(groups)},
               {"policy", uid.remainder(3)},
               {"obs", at::ones({count, 32})},
               {"tokens", Jagged(tokens)}},
              {count});
}

int64_t OperationsOfTake(int64_t rows, int64_t appends, int64_t taken_groups) {
  const TestServer server("sim:0");
  const RemoteQueue queue = server.client().OpenQueue("queue", {.key = "uid"}).value();
  for (int64_t first = 0; first < rows; first += rows / appends)
    EXPECT_OK(queue.Append(Rollouts(first, rows / appends, rows / 4)));
  sim::TakeCounters();
  const RemoteWork work =
      queue.Take(taken_groups, {.where = Col("policy") >= 0, .group_by = "prompt", .group_size = 4})
          .value();
  EXPECT_EQ(work.Fetch().value().batch_size(), Shape{4 * taken_groups});
  EXPECT_OK(work.Ack());
  const sim::Counters cost = sim::TakeCounters();
  return cost.kernels + cost.transfers + cost.syncs;
}

TEST(QueueTraffic, OperationsOfATakeGrowWithNeitherRowsNorGroupsNorAppends) {
  // A column of up to 64 scattered rows takes one kernel, and a longer one a fixed few.
  const int64_t bound = OperationsOfTake(256, 16, 32);
  EXPECT_LE(bound, 60);
  EXPECT_LE(OperationsOfTake(16'384, 16, 32), bound);
  EXPECT_LE(OperationsOfTake(16'384, 16, 1024), bound);
  EXPECT_LE(OperationsOfTake(1024, 1024, 256), bound);
  EXPECT_LE(OperationsOfTake(1024, 1024, 8), 8);
}

TEST(QueueTraffic, ALateColumnMovesItsOwnBytesAndAWaitNone) {
  const TestServer server("sim:0");
  const RemoteQueue queue = server.client().OpenQueue("queue", {.key = "uid"}).value();
  ASSERT_OK(
      queue.Append(Dict({{"uid", Counting({4})}, {"pixels", at::ones({4, 1'000'000})}}, {4})));
  const int64_t held = sim::AllocatedBytes();
  sim::TakePeakBytes();
  sim::TakeCounters();
  ASSERT_OK(queue.Update(std::vector<int64_t>{3, 1}, Dict({{"reward", Floats({1, 2})}})));
  const sim::Counters cost = sim::TakeCounters();
  EXPECT_LT(cost.host_to_device_bytes + cost.device_to_host_bytes, 1024);
  EXPECT_LT(sim::TakePeakBytes() - held, 4096);

  EXPECT_TRUE(absl::IsDeadlineExceeded(
      queue.Take(1, {.where = Col("reward") > 2}, {.timeout = {}}).status()));
  EXPECT_EQ(queue.DeleteWhere(Col("reward") > 1).value(), 1);
  const sim::Counters none = sim::TakeCounters();
  EXPECT_EQ(none.kernels + none.transfers + none.syncs, 0);
}

}  // namespace
}  // namespace tdserve
