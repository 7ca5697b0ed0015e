// The Async forms of the C++ SDK: taking results, holding no threads, and stopping at every stage.

#include <filesystem>
#include <future>
#include <random>

#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include "proto/lane/socket.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

using testing::HasSubstr;
using Keys = std::vector<int64_t>;

TensorDict Rows(const Keys& uids) { return Dict({{"uid", Longs(uids)}}, {std::ssize(uids)}); }

// Of many chunks.
TensorDict Large() { return Dict({{"x", at::zeros({int64_t{6} << 20}, at::kFloat)}}); }

int64_t CountThreads() {
  return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
}

// The least that a coroutine needs. It starts at once, and its owner destroys it.
struct Coroutine {
  // NOLINTBEGIN(readability-identifier-naming,readability-convert-member-functions-to-static)
  struct promise_type {
    Coroutine get_return_object() {
      return {std::coroutine_handle<promise_type>::from_promise(*this)};
    }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };
  // NOLINTEND(readability-identifier-naming,readability-convert-member-functions-to-static)

  std::coroutine_handle<promise_type> handle;  // Until it has ended.
};

Coroutine CopyWhenThere(Client client, std::shared_ptr<std::promise<absl::Status>> outcome) {
  const absl::StatusOr<RemoteTensorDict> source = co_await client.WaitAsync("source");
  const absl::StatusOr<TensorDict> td = co_await source.value().FetchAsync();
  outcome->set_value((co_await client.PutAsync("copy", td.value())).status());
}

class Async : public ServerTest {
 protected:
  ServerStatus State() const { return client().GetStatus().value(); }
  bool HasWaiters(int64_t count) const {
    return Eventually([&] { return State().waiter_count == count; });
  }
  bool IsIdle() const {
    return Eventually([&] {
      const ServerStatus state = State();
      return state.waiter_count + state.result_count + state.upload_count + state.download_count ==
             0;
    });
  }

  // Stops the call at some moment from before it has left to after it has ended.
  template <typename T>
  Future<T>::Result StopSometime(Future<T> call) {
    absl::SleepFor(absl::Microseconds(random_() % (uint32_t{1} << (random_() % 14))));
    call.Cancel();
    typename Future<T>::Result result = call.Get();
    EXPECT_TRUE(result.ok() || absl::IsCancelled(StatusOf(result))) << StatusOf(result);
    return result;
  }

 private:
  std::mt19937 random_{7};  // NOLINT(bugprone-random-generator-seed)
};
ON_EACH_DEVICE(Async);

TEST_P(Async, TheFiveOperationsGiveWhatTheBlockingOnesDo) {
  const TensorDict td = Dict({{"uid", Longs({2, 1, 2})}, {"a.b", Jagged({{1}, {}, {2, 3}})}}, {3});
  const RemoteTensorDict remote = client().PutAsync("td", td).Get().value();
  EXPECT_SAME(remote.FetchAsync().Get(), td);
  EXPECT_EQ(remote.Keys().ListAsync().Get().value(), remote.Keys().List().value());
  EXPECT_SAME(remote.GetPaddedAsync("a.b").Get(), remote.GetPadded("a.b").value());
  EXPECT_SAME(remote.UnflattenKeysAsync().Get()->Fetch(), td.UnflattenKeys().value());
  EXPECT_SAME(remote.SplitKeysAsync({KeySet::Keys({"uid"})}).Get()->at(0).Fetch(),
              td.Select({"uid"}).value());
  EXPECT_SAME(remote.GroupByAsync("uid").Get()->FetchIndicesAsync().Get(), Longs({1, 0, 2}));
  EXPECT_ERROR(remote.GetTensorAsync("absent").Get(), kKeyNotFound, "absent");
  EXPECT_OK(client().DeleteAsync("td").Get());
  EXPECT_ERROR(client().DeleteAsync("td").Get(), kNameNotFound, "td");
}

TEST_P(Async, ACallKeepsItsArgumentsAndItsClient) {
  Future<RemoteTensorDict> waiting =
      Client::Connect(server().address())->WaitAsync(std::string(100, 'n'));
  const RemoteReplay replay = client().OpenReplayAsync("r", {.max_rows = 4}).Get().value();
  ASSERT_OK(replay.AppendAsync(Rows({5, 6})).Get());
  Future<UpdatedRows> update = replay.UpdatePrioritiesAsync(Keys{0, 1}, std::vector{0.0, 1.0});
  ASSERT_OK(update.Get());
  EXPECT_EQ(replay.SampleAsync(2).Get().value().ids, (Keys{1, 1}));
  Put(Rows({1}), std::string(100, 'n'));
  EXPECT_SAME(waiting.Get()->Fetch(), Rows({1}));
}

TEST_P(Async, AResultIsTakenOnceByGetACallbackOrACoroutine) {
  Future<bool> contains = client().ContainsAsync("source");
  EXPECT_TRUE(contains.WaitFor(absl::Minutes(2)));
  EXPECT_FALSE(contains.Get().value());
  EXPECT_TRUE(absl::IsFailedPrecondition(contains.Get().status()));

  Future<RemoteTensorDict> never = client().WaitAsync("never");
  std::promise<absl::Status> blocked;
  client().WaitAsync("source").Then([&](const absl::StatusOr<RemoteTensorDict>& source) {
    blocked.set_value(source.ok() ? never.Get().status() : source.status());
  });
  const auto copied = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> outcome = copied->get_future();
  CopyWhenThere(client(), copied);
  ASSERT_TRUE(HasWaiters(3));
  Put(Rows({1, 2}), "source");
  EXPECT_THAT(blocked.get_future().get().message(), HasSubstr("use Then or co_await"));
  EXPECT_OK(outcome.get());
  EXPECT_SAME(client()["copy"].Fetch(), Rows({1, 2}));
  EXPECT_FALSE(never.is_done());
}

TEST_P(Async, AThousandCallsWaitWithoutAThreadEach) {
  const RemoteQueue queue = client().OpenQueueAsync("queue", {.key = "uid"}).Get().value();
  const int64_t threads = CountThreads();
  std::vector<Future<RemoteWork>> takes;
  Keys uids;
  for (int64_t uid = 0; uid < 1000; ++uid) {
    takes.push_back(queue.TakeAsync(1, {}, {.lease = absl::Hours(1)}));
    uids.push_back(uid);
  }
  ASSERT_TRUE(HasWaiters(1000));
  EXPECT_LT(CountThreads(), threads + 50);  // gRPC sizes its own pool, and the server is here too.
  ASSERT_OK(queue.AppendAsync(Rows(uids)).Get());
  Keys taken;
  for (Future<RemoteWork>& take : takes) {
    const RemoteWork work = take.Get().value();
    taken.push_back(work.GetTensor("uid").value().item<int64_t>());
    ASSERT_OK(work.AckAsync().Get());
  }
  EXPECT_THAT(taken, testing::WhenSorted(uids));
}

TEST_P(Async, AStopBeforeTheStartSendsNothing) {
  const std::stop_source stop;
  stop.request_stop();
  const CallOptions call{.stop_token = stop.get_token()};
  EXPECT_TRUE(absl::IsCancelled(client().PutAsync("td", Rows({1}), {.call = call}).Get().status()));
  EXPECT_EQ(client().traffic().sent_bytes, 0);
}

TEST_P(Async, AWaitEndsByCancelByItsTokenOrWithItsFutureOrCoroutine) {
  const RemoteQueue queue = client().OpenQueue("queue", {.key = "uid", .max_rows = 1}).value();
  const RemoteReplay replay = client().OpenReplay("replay", {.max_rows = 1}).value();
  ASSERT_OK(queue.Append(Rows({1})));
  const std::stop_source stop;
  Future<RemoteTensorDict> take = client()["rows"].TakeAsync(1);
  Future<int64_t> append = queue.AppendAsync(Rows({2}), {.call = {.stop_token = stop.get_token()}});
  Future<LoadedWeights> load = client().LoadAsync("weights");
  std::optional<Future<ReplaySample>> sample = replay.SampleAsync(1);
  const Coroutine coroutine = CopyWhenThere(client(), nullptr);
  ASSERT_TRUE(HasWaiters(5));

  take.Cancel();
  load.Cancel();
  stop.request_stop();
  sample.reset();
  coroutine.handle.destroy();
  EXPECT_TRUE(absl::IsCancelled(take.Get().status()));
  EXPECT_TRUE(absl::IsCancelled(append.Get().status()));
  EXPECT_TRUE(absl::IsCancelled(load.Get().status()));
  EXPECT_TRUE(IsIdle());
  ASSERT_OK(queue.Delete(Keys{1}));
  EXPECT_EQ(queue.Counts().value().rows, 0);
}

TEST_P(Async, AStopAtEachChunkOfAnUploadStoresAllOrNothingAndSaysWhich) {
  const TensorDict td = Large();
  bool has_stopped = true;
  for (int chunk = 0; has_stopped; ++chunk) {
    const std::stop_source stop;
    int seen = 0;
    const auto on_progress = [&](int64_t, int64_t) {
      if (seen++ == chunk) stop.request_stop();
    };
    const absl::Status status =
        client()
            .PutAsync("td", td,
                      {.call = {.stop_token = stop.get_token(), .on_progress = on_progress}})
            .Get()
            .status();
    has_stopped = stop.stop_requested();
    EXPECT_TRUE(status.ok() ? chunk > 5 : absl::IsCancelled(status)) << status;
    ASSERT_TRUE(IsIdle());
    EXPECT_EQ(client().Delete("td").ok(), status.ok());
    EXPECT_TRUE(Eventually([&] { return server().UsedBytes() == 0; }));
  }
}

TEST_P(Async, AStopThatComesTooLateGivesTheResult) {
  const std::stop_source stop;
  const auto once_applied = [&](int64_t, int64_t) {
    EXPECT_TRUE(Eventually([&] { return client().Contains("td").value(); }));
    stop.request_stop();
  };
  const CallOptions call{.stop_token = stop.get_token(), .on_progress = once_applied};
  EXPECT_EQ(client().AppendAsync("td", Rows({1, 2}), {.call = call}).Get().value().row_count, 2);
}

TEST_P(Async, AStopDuringADownloadFreesIt) {
  const RemoteTensorDict remote = Put(Large());
  const std::stop_source stop;
  const CallOptions call{.stop_token = stop.get_token(),
                         .on_progress = [&](int64_t, int64_t) { stop.request_stop(); }};
  EXPECT_TRUE(absl::IsCancelled(remote.FetchAsync({.call = call}).Get().status()));
  EXPECT_TRUE(IsIdle());
}

TEST_P(Async, AStopAtAnyMomentLosesNoRowAndLeavesNoResult) {
  const RemoteTensorDict rows = Put(Rows(Keys(200, 1)), "rows");
  int64_t expected = 200;
  for (int round = 0; round < 100; ++round) {
    expected += StopSometime(client().AppendAsync("rows", Rows({1}))).ok() ? 1 : 0;
    expected -= StopSometime(rows.TakeAsync(2)).ok() ? 2 : 0;
    StopSometime(rows.SnapshotAsync()).IgnoreError();
    StopSometime(rows.GroupByAsync("uid")).IgnoreError();
    StopSometime(client().WaitAsync("rows")).IgnoreError();
    ASSERT_EQ(rows.Stat().value().batch_size, Shape{expected});
  }
  client().WaitForReleases(absl::Minutes(1));
  EXPECT_EQ(State().result_count, 0);
}

TEST_P(Async, AStoppedTakeOfWorkIsNoDelivery) {
  const RemoteQueue queue =
      client().OpenQueue("queue", {.key = "uid", .max_deliveries = 1}).value();
  for (int64_t uid = 0; uid < 100; ++uid) {
    ASSERT_OK(queue.Append(Rows({uid})));
    absl::StatusOr<RemoteWork> work = StopSometime(queue.TakeAsync(1));
    if (!work.ok()) work = queue.Take(1, {}, {.timeout = absl::ZeroDuration()});
    ASSERT_OK(work);
    if (!StopSometime(work->AckAsync()).ok()) {
      ASSERT_OK(work->Ack());
    }
    ASSERT_EQ(queue.Counts().value().rows, 0);
  }
}

TEST_P(Async, CallsThatAreStoppedAmongOthersKnowTheirOutcomes) {
  const RemoteQueue queue = client().OpenQueue("queue", {.key = "uid"}).value();
  for (int round = 0; round < 10; ++round) {
    std::vector<Future<RemoteWork>> takes;
    takes.reserve(100);
    while (takes.size() < 100) takes.push_back(queue.TakeAsync(1));
    ASSERT_TRUE(HasWaiters(100));
    for (const Future<RemoteWork>& take : takes) {
      take.Cancel();
      ASSERT_OK(client().Append("other", Rows({1})));
    }
    for (Future<RemoteWork>& take : takes) ASSERT_TRUE(absl::IsCancelled(take.Get().status()));
  }
}

TEST_P(Async, AStoppedFinishSaysWhetherItHasFinished) {
  for (int round = 0; round < 50; ++round) {
    const std::string name = absl::StrCat(round);
    const bool has_opened = StopSometime(client().OpenQueueAsync(name, {.key = "uid"})).ok();
    ASSERT_EQ(client().Contains(name).value(), has_opened);
    const RemoteQueue queue = client().OpenQueue(name, {.key = "uid"}).value();
    const bool has_finished = StopSometime(queue.FinishAsync()).ok();
    ASSERT_EQ(queue.Append(Rows({1})).ok(), !has_finished);
  }
}

TEST(AsyncOnAnAccelerator, ADeviceWithoutAnIndexIsTheCallersCurrentOne) {
  const TestServer server("cpu");
  const c10::Device second(SimDevice().type(), 1);
  const c10::DeviceGuard guard(second);
  const RemoteTensorDict remote = server.Put(Rows({1}));
  EXPECT_EQ(remote.GetTensorAsync("uid", {second.type()}).Get().value().device(), second);
}

TEST(AsyncOnAnAccelerator, ACallUsesItsCallersStream) {
  const TestServer server("cpu");
  const c10::impl::VirtualGuardImpl backend(SimDevice().type());
  const c10::Stream side = backend.getStreamFromGlobalPool(SimDevice());
  const c10::StreamGuard guard(side);
  std::vector<c10::Stream> seen;
  const CallOptions call{
      .on_progress = [&](int64_t, int64_t) { seen.push_back(backend.getStream(SimDevice())); }};
  // The tensor is empty, since the simulated device computes only on its default stream.
  const TensorDict td =
      Dict({{"x", at::empty({0}, SimDevice())}, {"s", NonTensor::Shared("text")}});
  ASSERT_OK(server.client().PutAsync("td", td, {.call = call}).Get());
  EXPECT_SAME(server.client()["td"].FetchAsync({SimDevice(), call}).Get(), td);
  EXPECT_THAT(seen, testing::AllOf(testing::SizeIs(testing::Ge(2)), testing::Each(side)));
}

TEST(AsyncWithoutAServer, AStopEndsTheRetriesAndSaysIfAWriteMayHaveApplied) {
  TestServer server("cpu");
  const Client fresh = Client::Connect(server.address(), {.retry_for = absl::Minutes(1)}).value();
  const Client known = Client::Connect(server.address(), {.retry_for = absl::Minutes(1)}).value();
  ASSERT_OK(known.Put("td", Rows({1})));
  ASSERT_OK(server.Stop());
  Future<RemoteTensorDict> unsent = fresh.PutAsync("td", Rows({2}));
  Future<RemoteTensorDict> sent = known.PutAsync("td", Rows({2}));
  // Had this failed first on `known`, that would forget the server, and `sent` would not be sent.
  Future<TensorDict> read = fresh["td"].FetchAsync();
  EXPECT_FALSE(sent.WaitFor(absl::Milliseconds(200)));
  unsent.Cancel();
  sent.Cancel();
  read.Cancel();
  EXPECT_TRUE(absl::IsCancelled(unsent.Get().status()));
  EXPECT_TRUE(absl::IsCancelled(read.Get().status()));
  EXPECT_ERROR(sent.Get(), kUnknownOutcome, "may have been applied");
}

TEST(AsyncWithoutAServer, SilenceMeetsTheIdleTimeoutAndTheCallsHaveALimit) {
  const std::string address = "unix:" + testing::TempDir() + absl::StrCat("silent-", getpid());
  const Descriptor listener = Listen(address).value();
  const Client client = Client::Connect(address, {.retry_for = absl::Minutes(1)}).value();
  EXPECT_THAT(
      client.ContainsAsync("td", {.idle_timeout = absl::Milliseconds(20)}).Get().status().message(),
      HasSubstr("no progress for 20ms"));

  std::vector<Future<bool>> calls;
  while (calls.empty() || !calls.back().is_done()) calls.push_back(client.ContainsAsync("td"));
  EXPECT_ERROR(calls.back().Get(), kLimitExceeded, "10000 asynchronous calls");
  calls.pop_back();
  for (const Future<bool>& call : calls) call.Cancel();
  for (Future<bool>& call : calls) EXPECT_TRUE(absl::IsCancelled(call.Get().status()));
  std::filesystem::remove(address.substr(address.find(':') + 1));
}

}  // namespace
}  // namespace tdserve
