// Append, Wait, Sample, Take and row writes through a server.

#include <future>

#include <grpcpp/grpcpp.h>

#include "tdserve/v1/service.grpc.pb.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

TensorDict Numbered(const std::vector<int64_t>& values) {
  return Dict({{"a.x", Longs(values)}}, {std::ssize(values)});
}

class RemoteRows : public ServerTest {
 protected:
  bool HasWaiters(int64_t count) const {
    return Eventually([&] { return client().GetStatus()->waiter_count == count; });
  }

  // Rows 2 to 13, in several blocks.
  RemoteTensorDict Blocks() const {
    for (int64_t i = 0; i < 14; ++i)
      EXPECT_OK(client().Append("td", Numbered({i}), {.max_rows = 12}));
    return client()["td"];
  }
};
ON_EACH_DEVICE(RemoteRows);

TEST_P(RemoteRows, AppendCreatesTheNameAndReportsWhatItDid) {
  const Appended first =
      client().Append("td", Numbered({0, 1}), {.max_rows = 3, .expected_version = 0}).value();
  const Appended second = client().Append("td", Numbered({2, 3})).value();
  EXPECT_EQ(std::tie(first.row_count, first.first_row_id, second.row_count, second.first_row_id),
            std::make_tuple(2, 0, 3, 2));
  const TensorDictInfo info = client()["td"].Stat().value();
  EXPECT_EQ(std::tie(info.version, info.first_row_id, info.max_rows),
            std::make_tuple(second.version, 1, 3));
  EXPECT_ERROR(client().Append("td", Numbered({4}), {.expected_version = first.version}),
               kVersionConflict, "");
  EXPECT_ERROR(client().Append("other", Dict({})), kIncompatible, "batch dimension");
  EXPECT_FALSE(client().Contains("other").value());
  EXPECT_EQ(Put(Numbered({9})).Stat()->first_row_id, 4);
}

TEST_P(RemoteRows, KeyOperationsWorkOnAnAppendedName) {
  const RemoteTensorDict td = Blocks();
  const at::Tensor x = Counting({12}).add(2);
  ASSERT_OK(td.Set("y", x.neg()));
  ASSERT_OK(td.Update(Dict({{"s", NonTensor::Shared("all")}})));
  EXPECT_ERROR(td.Set("z", Counting({11})), kIncompatible, R"(key "z")");
  ASSERT_OK(td.WithUnflattenedKeys(
      [&](const RemoteTensorDict& nested) { return nested.Set({"a", "w"}, x).status(); }));
  const auto parts =
      td.SplitKeysInPlace({KeySet::Keys({"a.w", "new"})}, {.strict = false, .default_value = x})
          .value();
  EXPECT_SAME(parts[0].Fetch(), Dict({{"a.w", x}, {"new", x}}, {12}));
  ASSERT_OK(td.Delete("y"));
  ASSERT_OK(td.UnflattenKeysInPlace());
  EXPECT_SAME(td.Fetch(), Dict({{"s", NonTensor::Shared("all")}, {{"a", "x"}, x}}, {12}));
  EXPECT_EQ(client()
                .Append("td", Dict({{"s", Strings({"last"})}, {{"a", "x"}, Longs({14})}}, {1}))
                ->row_count,
            12);
  EXPECT_SAME(td.Index(Slice{.start = -2}).Fetch(),
              Dict({{"s", Strings({"all", "last"})}, {{"a", "x"}, Longs({13, 14})}}, {2}));
}

TEST_P(RemoteRows, AFullAppendedNameIsReadWithoutJoiningItsBlocks) {
  const TestServer small(GetParam(), {.limits = {.max_bytes = 8000}});
  for (int64_t i = 0; i < 6; ++i)
    ASSERT_OK(
        small.client().Append("td", Dict({{"a.x", Counting({140})}}, {140}), {.max_rows = 840}));
  const RemoteTensorDict td = small.client()["td"];
  EXPECT_SAME(td.UnflattenKeys()->GetTensor({"a", "x"}), Counting({840}).remainder(140));
  EXPECT_EQ(td.Fetch()->batch_size(), Shape{840});
  EXPECT_OK(td.Sample(20));
}

TEST_P(RemoteRows, SampleGivesIdsThatUpdateRowsTakes) {
  const RemoteTensorDict td = Blocks();
  const RemoteTensorDict pinned = td.Snapshot().value();
  const Sampled sampled =
      td.Select({"a.x"}).Sample(12, {.replacement = false, .with_ids = true}).value();
  EXPECT_SAME(sampled.rows, Numbered(sampled.ids));
  ASSERT_OK(client().Append("td", Numbered({14})));
  EXPECT_EQ(td.UpdateRows(sampled.ids, Dict({{"a.x", Longs(sampled.ids).neg()}}))->skipped_count,
            1);
  EXPECT_SAME(td.Index(RowIndex::Rows({0, -2, -1})).Fetch(), Numbered({-3, -13, 14}));
  EXPECT_SAME(pinned.GetTensor("a.x"), Counting({12}).add(2));
  EXPECT_ERROR(td.Index(Slice{}).Sample(1, {.with_ids = true}), kInvalidValue, "no ids");
}

TEST_P(RemoteRows, ALockBlocksAppendAndTakeButNotRowWrites) {
  const RemoteTensorDict td = Put(Numbered({1}));
  ASSERT_OK(td.Lock());
  EXPECT_ERROR(client().Append("td", Numbered({2})), kLocked, "locked");
  EXPECT_ERROR(td.Take(1), kLocked, "locked");
  EXPECT_OK(td.SetRows(0, Dict({{"a.x", Scalar(5)}})));
  EXPECT_SAME(td.Fetch(), Numbered({5}));
}

TEST_P(RemoteRows, TakeMovesExactlyTheFirstRowsOrNone) {
  const RemoteTensorDict td = Blocks();
  EXPECT_ERROR(td.Take(13), kInvalidValue, "max_rows");
  EXPECT_ERROR(td.Take(0), kInvalidValue, "0 rows");
  EXPECT_ERROR(td.Take(1, {.save_as = "~bad"}), kInvalidValue, "reserved");
  EXPECT_ERROR(td.Take(1, {.save_as = "td"}), kInvalidValue, "replace");
  const RemoteTensorDict taken = td.Take(3, {.timeout = absl::ZeroDuration()}).value();
  EXPECT_SAME(taken.Fetch(), Numbered({2, 3, 4}));
  EXPECT_EQ(taken.Stat()->first_row_id, 2);
  EXPECT_EQ(
      td.Take(10, {.timeout = absl::Milliseconds(10)}).status(),
      absl::DeadlineExceededError(
          R"(tensordict "td": timed out after 10ms waiting for 10 rows; it has 9 of 10 rows)"));
  EXPECT_EQ(td.Take(9, {.save_as = "rest"})->name(), "rest");
  EXPECT_SAME(td.Fetch(), Numbered({}));
}

TEST_P(RemoteRows, SavedRowsKeepTheirIdsWhateverTheNameHeld) {
  Put(Numbered({0, 0, 0, 0, 0}), "saved");
  EXPECT_EQ(Blocks().Take(1, {.save_as = "saved"})->Stat()->first_row_id, 2);
}

TEST_P(RemoteRows, AWaitThatCanNeverEndFailsAtOnce) {
  EXPECT_ERROR(Put(Dict({})).Take(1), kIncompatible, "without a batch dimension");
  EXPECT_ERROR(client()["~gone"].Take(1), kNameNotFound, "expired");
  EXPECT_ERROR(client().Wait("~gone"), kNameNotFound, "expired");
}

TEST_P(RemoteRows, ADefaultThatIsNotUsedNeedNotFit) {
  const RemoteTensorDict td = Blocks();
  const SplitKeysOptions options{.strict = false, .default_value = Scalar(1)};
  EXPECT_OK(td.SplitKeys({KeySet::Keys({"a.x"})}, options));
  EXPECT_ERROR(td.SplitKeys({KeySet::Keys({"absent"})}, options), kIncompatible, "batch size");
}

TEST_P(RemoteRows, TakenRowsWaitForARetryLongerThanOtherResults) {
  FakeClock clock;
  const TestServer timed(GetParam(), {.clock = clock.AsFunction()});
  v1::TakeRequest request;
  request.set_name(timed.Put(Numbered({1})).name());
  request.set_count(1);
  grpc::ClientContext context;
  v1::TakeResponse lost;
  const auto channel = grpc::CreateChannel(timed.address(), grpc::InsecureChannelCredentials());
  ASSERT_TRUE(v1::TensorDictService::NewStub(channel)->Take(&context, request, &lost).ok());
  clock.Advance(absl::Seconds(119));
  EXPECT_SAME(timed.client()[lost.result().name()].Fetch(), Numbered({1}));
}

TEST_P(RemoteRows, WaitReturnsTheVeryVersionAndCanBeCancelled) {
  const uint64_t old = Put(Numbered({0})).Stat()->version;
  const std::stop_source stop;
  auto newer =
      std::async(std::launch::async, [&] { return client().Wait("td", {.newer_than = old}); });
  auto never = std::async(std::launch::async, [&] {
    return client().Wait("absent", {.call = {.stop_token = stop.get_token()}});
  });
  ASSERT_TRUE(HasWaiters(2));
  for (int64_t i = 1; i < 4; ++i) Put(Numbered({i}));
  EXPECT_SAME(newer.get()->Fetch(), Numbered({1}));
  stop.request_stop();
  EXPECT_TRUE(absl::IsCancelled(never.get().status()));
  EXPECT_TRUE(HasWaiters(0));
}

TEST_P(RemoteRows, AThousandWaitersHoldNoWorker) {
  const TestServer one(GetParam(), {.workers = 1});
  const auto stub = v1::TensorDictService::NewStub(
      grpc::CreateChannel(one.address(), grpc::InsecureChannelCredentials()));
  v1::WaitRequest request;
  request.set_name("awaited");
  std::vector<grpc::ClientContext> contexts(1000);
  std::vector<v1::WaitResponse> responses(1000);
  std::atomic<int> woken = 0;
  for (size_t i = 0; i < contexts.size(); ++i) {
    stub->async()->Wait(&contexts[i], &request, &responses[i], [&](const grpc::Status& status) {
      EXPECT_TRUE(status.ok());
      ++woken;
    });
  }
  EXPECT_TRUE(Eventually([&] { return one.client().GetStatus()->waiter_count == 1000; }));
  EXPECT_SAME(one.Put(Numbered({1})).Fetch(), Numbered({1}));
  EXPECT_EQ(woken, 0);
  one.Put(Dict({}), "awaited");
  EXPECT_TRUE(Eventually([&] { return woken == 1000; }));
}

TEST(Waiting, StoppingTheServerEndsIt) {
  std::optional<TestServer> server(std::in_place, "cpu");
  const Client client =
      Client::Connect(server->address(), {.retry_for = absl::ZeroDuration()}).value();
  auto waiting = std::async(std::launch::async, [&] { return client.Wait("absent"); });
  ASSERT_TRUE(Eventually([&] { return client.GetStatus()->waiter_count == 1; }));
  server.reset();
  EXPECT_TRUE(absl::IsUnavailable(waiting.get().status()));
}

TEST(Retries, ACallAfterARestartJustWorks) {
  auto server =
      Server::Start({.listen = "127.0.0.1:0", .device = "cpu", .shutdown_grace = {}}).value();
  const std::string address = server->address();
  const Client client = Client::Connect(address).value();
  ASSERT_OK(client.Put("td", Dict({})));
  server.reset();
  server = Server::Start({.listen = address, .device = "cpu", .shutdown_grace = {}}).value();
  EXPECT_FALSE(client.Contains("td").value());
  EXPECT_OK(client.Put("td", Dict({})));
}

}  // namespace
}  // namespace tdserve
