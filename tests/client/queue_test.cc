// Queues through the C++ SDK: waiting, time, and shares. model_test.cc has the rules for rows.

#include <future>

#include "tests/support/test_server.h"

namespace tdserve {
namespace {

using testing::HasSubstr;
using Keys = std::vector<int64_t>;

TensorDict Rows(const Keys& uids, const Keys& groups = {}) {
  return Dict({{"uid", Longs(uids)}, {"group", Longs(groups.empty() ? uids : groups)}},
              {std::ssize(uids)});
}

Keys UidsOf(const absl::StatusOr<RemoteWork>& work) {
  const at::Tensor uids = work.value().GetTensor("uid").value();
  return {uids.const_data_ptr<int64_t>(), uids.const_data_ptr<int64_t>() + uids.numel()};
}

class Queues : public DeviceTest {
 protected:
  RemoteQueue Open(QueueOptions options = {}) const {
    options.key = "uid";
    return client().OpenQueue("queue", options).value();
  }
  const Client& client() const { return server_.client(); }

  // Leases are long, because the client renews them by the real clock.
  static absl::StatusOr<RemoteWork> TakeNow(const RemoteQueue& queue, int64_t count,
                                            const WorkQuery& query = {}) {
    return queue.Take(count, query, {.lease = absl::Minutes(10), .timeout = {}});
  }

  // Returns once the call is waiting in the server.
  template <typename Call>
  auto Blocked(Call call) const {
    const int64_t before = client().GetStatus().value().waiter_count;
    auto future = std::async(std::launch::async, call);
    EXPECT_TRUE(Eventually([&] { return client().GetStatus().value().waiter_count > before; }));
    return future;
  }

  FakeClock clock_;
  TestServer server_{GetParam(), {.clock = clock_.AsFunction()}};
};
ON_EACH_DEVICE(Queues);

TEST_P(Queues, TakersAreServedInOrderAndOneWhoCannotBeBlocksNobody) {
  const RemoteQueue queue = Open();
  auto greedy = Blocked([&] { return queue.Take(5); });
  auto first = Blocked([&] { return queue.Take(2); });
  auto second = Blocked([&] { return queue.Take(1); });
  ASSERT_OK(queue.Append(Rows({1, 2, 3})));
  const auto held = std::pair(first.get(), second.get());
  EXPECT_EQ(UidsOf(held.first), (Keys{1, 2}));
  EXPECT_EQ(UidsOf(held.second), Keys{3});
  ASSERT_OK(queue.Append(Rows({4, 5, 6, 7})));
  ASSERT_OK(held.second->Release());
  EXPECT_EQ(UidsOf(greedy.get()), (Keys{3, 4, 5, 6, 7}));
}

TEST_P(Queues, ALateColumnWakesATakerAndATimeoutSaysWhatWasMissing) {
  const RemoteQueue queue = Open();
  const WorkQuery query{.select = {{"reward"}}, .group_by = "group", .group_size = 2};
  ASSERT_OK(queue.Append(Rows({1, 2, 3, 4}, {7, 8, 7, 8})));
  ASSERT_OK(queue.Update(Keys{1, 2, 3}, Dict({{"reward", Floats({1, 2, 3})}})));
  EXPECT_THAT(queue.Take(2, query, {.timeout = absl::Milliseconds(1)}).status().message(),
              HasSubstr(R"(1 of 2 groups are complete; 1 rows lack "reward")"));
  auto taken = Blocked([&] { return queue.Take(2, query); });
  ASSERT_OK(queue.Update(Keys{4}, Dict({{"reward", Floats({4})}})));
  const RemoteWork work = taken.get().value();
  EXPECT_SAME(work.Fetch(), Dict({{"uid", Longs({1, 3, 2, 4})},
                                  {"reward", Floats({1, 3, 2, 4})},
                                  {"group", Longs({7, 7, 8, 8})}},
                                 {4}));
  EXPECT_EQ(work.GroupBy("group").value().groups.size(), 2);
}

TEST_P(Queues, AnExpiredLeaseWakesATakerAndItsAckWritesNothing) {
  const RemoteQueue queue = Open();
  ASSERT_OK(queue.Append(Rows({1})));
  const RemoteWork late = TakeNow(queue, 1).value();
  auto next = Blocked([&] { return queue.Take(1); });
  clock_.Advance(absl::Minutes(10));
  EXPECT_EQ(UidsOf(next.get()), Keys{1});
  EXPECT_ERROR(late.Ack(Dict({{"reward", Floats({1})}})), kLeaseLost, "the lease has ended");
  EXPECT_ERROR(late.Fetch(), kLeaseLost, "the lease has ended");
  EXPECT_EQ(queue.Counts().value().columns.size(), 2);
}

TEST_P(Queues, UseRenewsALeaseUpToMaxHold) {
  const RemoteQueue queue = Open();
  ASSERT_OK(queue.Append(Rows({1, 2})));
  const RemoteWork kept = TakeNow(queue, 1).value();
  const RemoteWork capped =
      queue.Take(1, {}, {.lease = absl::Minutes(10), .max_hold = absl::Minutes(15)}).value();
  for (int turn = 0; turn < 2; ++turn) {
    clock_.Advance(absl::Minutes(8));
    ASSERT_OK(kept.Stat());
    ASSERT_OK(capped.Stat());
  }
  EXPECT_OK(kept.Ack());
  EXPECT_ERROR(capped.Ack(), kLeaseLost, "max_hold");
}

TEST_P(Queues, DroppedWorkIsOfferedAgain) {
  const RemoteQueue queue = Open();
  ASSERT_OK(queue.Append(Rows({1})));
  ASSERT_OK(TakeNow(queue, 1));
  EXPECT_EQ(UidsOf(queue.Take(1)), Keys{1});
}

TEST_P(Queues, AnIncompleteGroupGoesAfterItsTimeout) {
  const RemoteQueue queue = Open();
  const WorkQuery query{.group_by = "group", .group_size = 3, .group_timeout = absl::Minutes(1)};
  ASSERT_OK(queue.Append(Rows({1, 2}, {7, 7})));
  clock_.Advance(absl::Seconds(40));
  ASSERT_OK(queue.Append(Rows({3}, {8})));
  auto taken = Blocked([&] { return queue.Take(1, query); });
  clock_.Advance(absl::Seconds(20));
  const auto work = taken.get();
  EXPECT_EQ(UidsOf(work), (Keys{1, 2}));
  EXPECT_TRUE(absl::IsDeadlineExceeded(TakeNow(queue, 1, query).status()));
}

TEST_P(Queues, AFullQueueHoldsAppendsBackButNeitherColumnsNorTheRestOfAGroup) {
  const RemoteQueue queue = Open({.max_rows = 3});
  ASSERT_OK(queue.Append(Rows({1, 2, 3}, {7, 8, 9})));
  EXPECT_THAT(queue.Append(Rows({4}), {.timeout = {}}).status().message(),
              HasSubstr("no room for 1 rows"));
  EXPECT_ERROR(queue.Append(Rows({4, 5, 6, 7})), kInvalidValue, "would never fit");
  EXPECT_OK(queue.Update(Keys{1}, Dict({{"reward", Floats({1})}}), {.timeout = {}}));

  const WorkQuery pairs{.group_by = "group", .group_size = 2};
  auto partner = Blocked([&] { return queue.Append(Rows({5}, {8})); });
  EXPECT_EQ(queue.Counts().value().waiting_appends, 1);
  const auto work = queue.Take(1, pairs);
  EXPECT_EQ(partner.get().value(), 4);
  EXPECT_EQ(UidsOf(work), (Keys{2, 5}));

  // While a whole group is there, only what a group lacks gets in.
  EXPECT_FALSE(queue.Append(Rows({6, 7}, {9, 9}), {.timeout = {}}).ok());
  auto stranger = Blocked([&] { return queue.Append(Rows({4}, {10})); });
  ASSERT_OK(work->Ack());
  EXPECT_EQ(stranger.get().value(), 3);
}

TEST_P(Queues, AFullQueueOfIncompleteGroupsTakesAnyRowsUntilATakeCanBeServed) {
  const RemoteQueue queue = Open({.max_rows = 3});
  const WorkQuery pairs{.group_by = "group", .group_size = 2};
  ASSERT_OK(queue.Append(Rows({1, 2, 3}, {7, 7, 8})));
  ASSERT_OK(TakeNow(queue, 1, pairs).value().Release());
  auto stranger = Blocked([&] { return queue.Append(Rows({4}, {9})); });
  auto work = std::async(std::launch::async, [&] { return queue.Take(2, pairs); });
  EXPECT_EQ(stranger.get().value(), 4);
  ASSERT_OK(queue.Append(Rows({5}, {9})));
  const auto held = work.get();
  EXPECT_EQ(UidsOf(held), (Keys{1, 2, 4, 5}));
  EXPECT_FALSE(queue.Append(Rows({6}), {.timeout = {}}).ok());
}

TEST_P(Queues, AfterFinishAnIncompleteGroupDoesNotWaitForItsTimeout) {
  const RemoteQueue queue = Open();
  ASSERT_OK(queue.Append(Rows({1, 2, 3}, {8, 8, 7})));
  ASSERT_OK(queue.Finish());
  EXPECT_EQ(UidsOf(TakeNow(
                queue, 3, {.group_by = "group", .group_size = 2, .group_timeout = absl::Hours(1)})),
            (Keys{3, 1, 2}));
}

TEST_P(Queues, ARankGetsWhatIsLeftOfItsShareAndAnAbandonedStepIsDealtAnew) {
  const RemoteQueue queue = Open();
  const auto share = [&](int64_t rank, int64_t size) {
    return TakeNow(queue, 6, {.part = {{rank, size, 0}}});
  };
  ASSERT_OK(queue.Append(Rows({0, 1, 2, 3, 4, 5})));
  ASSERT_OK(queue.Finish());
  const auto first = share(0, 3);
  EXPECT_EQ(UidsOf(first), (Keys{0, 3}));
  EXPECT_THAT(share(0, 3).status().message(), HasSubstr("rank 0 still holds its share"));
  EXPECT_ERROR(share(1, 2), kInvalidValue, "leased to 3 ranks");
  ASSERT_OK(queue.Delete(Keys{1, 2, 5}));
  const std::array others = {share(1, 3), share(2, 3)};
  EXPECT_EQ(UidsOf(others[0]), Keys{4});
  EXPECT_EQ(UidsOf(others[1]), Keys{});
  clock_.Advance(absl::Hours(1));
  EXPECT_EQ(UidsOf(share(0, 1)), (Keys{0, 3, 4}));
}

TEST_P(Queues, FinishingOrDeletingEndsTheCallsThatWait) {
  const RemoteQueue queue = Open({.max_rows = 2});
  ASSERT_OK(queue.Append(Rows({1, 2}, {7, 8})));
  auto append = Blocked([&] { return queue.Append(Rows({3})); });
  auto never = Blocked([&] { return queue.Take(1, {.where = Col("uid") > 2}); });
  auto column = Blocked([&] { return queue.Take(1, {.select = {{"reward"}}}); });
  ASSERT_OK(queue.Finish());
  EXPECT_ERROR(append.get(), kLocked, "finished");
  EXPECT_ERROR(never.get(), kEndOfQueue, "finished");
  ASSERT_OK(client().Delete("queue"));
  EXPECT_ERROR(column.get(), kNameNotFound, "deleted");
  EXPECT_TRUE(Eventually([&] { return server_.UsedBytes() == 0; }));
}

TEST_P(Queues, ACancelledTakerTakesNothing) {
  const RemoteQueue queue = Open();
  std::stop_source stop;
  auto taken =
      Blocked([&] { return queue.Take(1, {}, {.call = {.stop_token = stop.get_token()}}); });
  stop.request_stop();
  EXPECT_TRUE(absl::IsCancelled(taken.get().status()));
  EXPECT_TRUE(Eventually([&] { return queue.Counts().value().consumers[0].waiting_takers == 0; }));
  ASSERT_OK(queue.Append(Rows({1})));
  EXPECT_EQ(UidsOf(TakeNow(queue, 1)), Keys{1});
}

TEST_P(Queues, RanksShareOneBatchInWholeBalancedGroups) {
  const RemoteQueue queue = Open();
  TensorDict rows = Rows({0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, {0, 1, 2, 3, 0, 1, 2, 3, 4, 4});
  ASSERT_OK(rows.Set("cost", Longs({9, 8, 2, 1, 9, 8, 2, 1, 0, 0})));
  ASSERT_OK(queue.Append(rows));
  const auto share = [&](int64_t rank, int64_t step) {
    return TakeNow(
        queue, 4,
        {.group_by = "group", .group_size = 2, .part = {{rank, 2, step}}, .balance_by = "cost"});
  };
  const auto second = share(1, 0);
  EXPECT_EQ(UidsOf(second), (Keys{1, 5, 2, 6}));
  EXPECT_EQ(queue.Counts().value().consumers[0].leased, 8);
  const auto first = share(0, 0);
  EXPECT_EQ(UidsOf(first), (Keys{0, 4, 3, 7}));

  // A rank that starts again gets the same share.
  ASSERT_OK(first->Release());
  const auto again = share(0, 0);
  EXPECT_EQ(UidsOf(again), (Keys{0, 4, 3, 7}));
  ASSERT_OK(again->Ack());
  ASSERT_OK(second->Ack());

  // At the end every rank has the same steps, so that none is left alone in a collective.
  ASSERT_OK(queue.Finish());
  const auto last = share(0, 1);
  EXPECT_EQ(UidsOf(last), (Keys{8, 9}));
  ASSERT_OK(last->Ack());
  const auto empty = share(1, 1);
  EXPECT_EQ(UidsOf(empty), Keys{});
  ASSERT_OK(empty->Ack());
  EXPECT_ERROR(share(0, 2), kEndOfQueue, "finished");
  EXPECT_ERROR(share(1, 2), kEndOfQueue, "finished");
}

TEST_P(Queues, AQueueAndATensorDictDoNotPassForEachOther) {
  const RemoteQueue queue = Open();
  const RemoteTensorDict td = server_.Put(Rows({1, 2}));
  EXPECT_EQ(queue.AppendFrom(td).value(), 2);
  EXPECT_ERROR(client().OpenQueue("td", {.key = "uid"}), kWrongType, "not a queue");
  EXPECT_ERROR(client().Put("queue", Rows({3})), kWrongType, "it is a queue");
  EXPECT_ERROR(client().Append("queue", Rows({3})), kWrongType, "it is a queue");
  EXPECT_ERROR(client()["queue"].Take(1), kWrongType, "it is a queue");
  EXPECT_ERROR(td.SaveAs("queue"), kWrongType, "it is a queue");
  EXPECT_ERROR(client()["queue"].Fetch(), kWrongType, "it is a queue");
  const TensorDictInfo info = client().List().value().at(0);
  EXPECT_TRUE(info.is_queue);
  EXPECT_EQ(info.batch_size, Shape{2});
}

}  // namespace
}  // namespace tdserve
