// Each limit refuses by naming its flag, and leaves a server that works.

#include "core/base/limits.h"

#include <future>

#include <absl/cleanup/cleanup.h>
#include <grpcpp/grpcpp.h>

#include "proto/codec/value_stream.h"
#include "proto/lane/ticket.h"
#include "proto/rpc/transport.h"
#include "server/runtime/lane_tickets.h"
#include "tdserve/v1/service.grpc.pb.h"
#include "tests/sim/sim_device.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

using testing::HasSubstr;

TensorDict Small() { return Dict({{"x", Longs({1, 2, 3})}}, {3}); }
TensorDict Large() { return Dict({{"x", Counting({8 << 20})}}); }

// A stock client that leaves its streams open.
class Stalling {
 public:
  explicit Stalling(const TestServer& server)
      : stub_(v1::TensorDictService::NewStub(
            grpc::CreateChannel(server.address(), grpc::InsecureChannelCredentials()))) {}
  ~Stalling() {
    upload_context_.TryCancel();
    download_context_.TryCancel();
  }
  Stalling(const Stalling&) = delete;
  Stalling& operator=(const Stalling&) = delete;

  // Sends some more chunks of Large(), or the rest.
  void Upload(int chunks) {
    if (!upload_) upload_ = stub_->Put(&upload_context_, &put_);
    while (chunks-- > 0 && !writer_->done()) {
      v1::PutRequest request;
      request.set_name("uploaded");
      EXPECT_OK(writer_->Next(*request.mutable_value()));
      upload_->Write(request);
    }
  }
  absl::Status FinishUpload() {
    upload_->WritesDone();
    return FromGrpc(upload_->Finish(), upload_context_);
  }

  void StartDownload(const std::string& name) {
    v1::FetchRequest request;
    request.mutable_view()->set_name(name);
    download_ = stub_->Fetch(&download_context_, request);
    download_->WaitForInitialMetadata();
  }
  absl::StatusOr<Value> FinishDownload() {
    ValueReader reader(c10::kCPU);
    for (v1::FetchResponse response; download_->Read(&response);)
      EXPECT_OK(reader.Add(*response.mutable_value()));
    const absl::Status status = FromGrpc(download_->Finish(), download_context_);
    return status.ok() ? reader.Finish() : status;
  }

 private:
  std::unique_ptr<v1::TensorDictService::Stub> stub_;
  std::unique_ptr<ValueWriter> writer_ = ValueWriter::Create(Large()).value();
  grpc::ClientContext upload_context_;
  grpc::ClientContext download_context_;
  v1::PutResponse put_;
  std::unique_ptr<grpc::ClientWriter<v1::PutRequest>> upload_;
  std::unique_ptr<grpc::ClientReader<v1::FetchResponse>> download_;
};

absl::Status PutOf(const TestServer& server, const TensorDict& td, std::string_view name = "td") {
  return server.client().Put(name, td).status();
}

struct Excess {
  int64_t limit;
  // Goes past it, on a server that holds Small() as "td".
  absl::Status (*call)(const TestServer&);
};

const std::map<std::string_view, Excess>& Excesses() {
  using Server = const TestServer&;
  static const auto* const excesses = new std::map<std::string_view, Excess>{
      {"max-bytes", {1000, [](Server server) { return PutOf(server, Large()); }}},
      {"max-host-bytes",
       {1000,
        [](Server server) {
          return server.client().Put("td", Large(), {.placement = Placement::kHost}).status();
        }}},
      {"max-metadata-bytes",
       {100'000,
        [](Server server) {
          return PutOf(server, Dict({{"s", Strings({std::string(60'000, 's')})}}));
        }}},
      {"max-names",
       {1,
        [](Server server) {
          EXPECT_ERROR(server.client().Append("second", Small()), kLimitExceeded, "--max-names");
          return PutOf(server, Small(), "second");
        }}},
      {"max-queue-columns",
       {1,
        [](Server server) {
          const RemoteQueue queue = server.client().OpenQueue("queue", {.key = "uid"}).value();
          return queue.Append(Dict({{"uid", Longs({1})}, {"x", Longs({1})}}, {1})).status();
        }}},
      {"max-consumers",
       {1,
        [](Server server) {
          return server.client()
              .OpenQueue("queue", {.key = "uid", .consumers = {{"a", "b"}}})
              .status();
        }}},
      {"max-lanes",
       {1,
        [](Server server) {
          const Client first =
              Client::Connect(server.address(), {.transport = Transport::kDirect}).value();
          const Client second =
              Client::Connect(server.address(), {.transport = Transport::kShared}).value();
          // It gets the one lane, unless the server's own client has that.
          first.GetStatus().IgnoreError();
          return second.GetStatus().status();
        }}},
      {"max-results",
       {1,
        [](Server server) {
          return server.client()["td"]
              .SplitKeysInPlace({KeySet::Keys({"x"}), KeySet::Keys({})})
              .status();
        }}},
      {"max-name-bytes", {2, [](Server server) { return PutOf(server, Small(), "long"); }}},
      {"max-key-bytes",
       {2, [](Server server) { return PutOf(server, Dict({{"long", Scalar(1)}})); }}},
      {"max-key-depth",
       {2, [](Server server) { return PutOf(server, Dict({{{"a", "b", "c"}, Scalar(1)}})); }}},
      {"max-rank",
       {2, [](Server server) { return PutOf(server, Dict({{"x", Counting({1, 1, 1})}})); }}},
      {"max-entries", {4, [](Server server) { return PutOf(server, Stack({Small(), Small()})); }}},
      {"max-non-tensor-values",
       {1, [](Server server) { return PutOf(server, Dict({{"s", Strings({"a", "b"})}})); }}},
      {"max-key-sets",
       {1,
        [](Server server) {
          return server.client()["td"].SplitKeys({KeySet::Keys({}), KeySet::Keys({})}).status();
        }}},
      {"max-batch-size",
       {5,
        [](Server server) {
          EXPECT_ERROR(server.client().Append("td", Small()), kLimitExceeded, "--max-batch-size");
          return PutOf(server, Dict({}, {2, 3}));
        }}},
      {"max-index-rows",
       {2,
        [](Server server) {
          const RemoteTensorDict td = server.client()["td"];
          EXPECT_ERROR(td.Sample(3), kLimitExceeded, "--max-index-rows");
          EXPECT_ERROR(td.SetRows(Slice{}, Small()), kLimitExceeded, "--max-index-rows");
          EXPECT_ERROR(td.UpdateRows({0, 1, 2}, Small()), kLimitExceeded, "--max-index-rows");
          return td.Index(RowIndex::Rows({0, 0, 0})).Fetch().status();
        }}},
      {"max-view-steps",
       {1,
        [](Server server) {
          return server.client()["td"].Index(Slice{}).Index(0).Fetch().status();
        }}},
      {"max-uploads",
       {1,
        [](Server server) {
          Stalling first(server);
          first.Upload(1);
          EXPECT_TRUE(Eventually([&] { return server.client().GetStatus()->upload_count == 1; }));
          return PutOf(server, Small());
        }}},
      {"max-downloads",
       {1,
        [](Server server) {
          Stalling first(server);
          first.StartDownload(server.Put(Large(), "large").name());
          return server.client()["td"].Fetch().status();
        }}},
      {"max-waiters",
       {1,
        [](Server server) {
          auto first =
              std::async(std::launch::async, [&] { return server.client().Wait("awaited"); });
          EXPECT_TRUE(Eventually([&] { return server.client().GetStatus()->waiter_count == 1; }));
          const absl::Status second = server.client().Wait("td").status();
          server.Put(Small(), "awaited");
          EXPECT_OK(first.get());
          return second;
        }}},
      {"max-kept-replies", {1, [](Server server) { return PutOf(server, Small()); }}},
      {"max-queued-calls",
       {1,
        [](Server server) {
          // On every transport group_by needs the worker, which then waits for the device.
          const Client impatient = Client::Connect(server.address(), {.retry_for = {}}).value();
          sim::SetHung(true);
          const absl::Cleanup recover = [] { sim::SetHung(false); };
          absl::Status refusal;
          EXPECT_TRUE(Eventually([&] {
            const CallOptions briefly{.deadline = absl::Now() + absl::Milliseconds(200)};
            refusal = impatient["td"].GroupBy("x", {.call = briefly}).status();
            return !absl::IsDeadlineExceeded(refusal);
          }));
          return refusal;
        }}},
  };
  return *excesses;
}

TEST(Limits, EachRefusesByNamingItsFlagAndLeavesAHealthyServer) {
  for (const LimitFlag& flag : LimitFlags()) {
    SCOPED_TRACE(flag.name);
    const Excess& excess = Excesses().at(flag.name);
    FakeClock clock;
    ServerOptions options{.workers = 1, .clock = clock.AsFunction()};
    options.limits.*flag.limit = excess.limit;
    const TestServer server("sim:0", options);
    const RemoteTensorDict td = server.Put(Small());
    const absl::Status refusal = excess.call(server);
    EXPECT_TRUE(flag.limit == &Limits::max_queued_calls ? absl::IsUnavailable(refusal)
                                                        : absl::IsResourceExhausted(refusal))
        << refusal;
    EXPECT_THAT(refusal.message(), HasSubstr(absl::StrCat("(--", flag.name, ")")));
    EXPECT_TRUE(Eventually([&] {
      const ServerStatus status = server.client().GetStatus().value();
      return status.upload_count + status.download_count == 0;
    }));
    EXPECT_OK(server.client().CheckHealth());
    EXPECT_SAME(td.Fetch(), Small());
    clock.Advance(kOutcomeWindow);
    EXPECT_TRUE(Eventually([&] { return PutOf(server, Small()).ok(); }));
  }
}

TEST(Limits, SmallRequestsForHugeWorkAreRefusedBeforeItStarts) {
  const TestServer server("cpu", {.limits = {.max_metadata_bytes = 8 << 20}});
  const auto stub = v1::TensorDictService::NewStub(
      grpc::CreateChannel(server.address(), grpc::InsecureChannelCredentials()));
  const auto put = [&](const TensorDict& td, const std::function<void(v1::ValueChunk&)>& inflate) {
    v1::PutRequest request;
    request.set_name("td");
    inflate(*request.mutable_value() = EncodeWhole(td).value());
    grpc::ClientContext context;
    v1::PutResponse response;
    const auto rpc = stub->Put(&context, &response);
    rpc->WriteLast(request, {});
    return rpc->Finish().error_message();
  };
  EXPECT_THAT(put(Dict({}, {1}),
                  [](auto& value) { value.mutable_entries(0)->set_shape(0, int64_t{1} << 60); }),
              HasSubstr("--max-batch-size"));
  EXPECT_THAT(
      put(Stack({Dict({})}), [](auto& value) { value.mutable_entries(1)->set_repeat(8'000'000); }),
      HasSubstr("--max-metadata-bytes"));
  // Two bytes on the wire for each, and forty in memory.
  EXPECT_ERROR(PutOf(server, Dict({{"s", NonTensor::Shared(NonTensorValue::List(500'000))}})),
               kOutOfMemory, "--max-metadata-bytes");

  const TensorDict no_bytes = Dict({}, {int64_t{1} << 30});
  for (int i = 0; i < 2; ++i) ASSERT_OK(server.client().Append("blocks", no_bytes));
  EXPECT_ERROR(server.client()["blocks"].Index(Slice{.step = 2}).Fetch(), kLimitExceeded,
               "--max-index-rows");

  // A thousand keys for each of a thousand members.
  Entries shared;
  for (int i = 0; i < 1000; ++i) shared.emplace_back(absl::StrCat(i), NonTensor::Shared(i));
  const RemoteTensorDict stack = server.Put(Stack(std::vector<TensorDict>(1000)));
  EXPECT_ERROR(stack.Update(Dict(shared)), kOutOfMemory, "--max-metadata-bytes");
  EXPECT_TRUE(stack.Keys().List()->empty());
}

TEST(Limits, StackingCountsTowardTheDepthOfUnflattenedKeys) {
  const TestServer server("cpu", {.limits = {.max_key_depth = 2}});
  EXPECT_ERROR(server.Put(Stack({Dict({{"a.b", Scalar(1)}})})).UnflattenKeysInPlace(),
               kLimitExceeded, "--max-key-depth");
}

TEST(Limits, AWaitsResultCountsAndSavedRowsNeitherCountNorFillTheReadHeadroom) {
  const TestServer server("cpu", {.limits = {.max_bytes = 8000, .max_results = 1}});
  const RemoteTensorDict td = server.Put(Dict({{"x", Counting({875})}}, {875}));
  const RemoteTensorDict only = server.client().Wait("td").value();
  EXPECT_ERROR(server.client().Wait("td"), kLimitExceeded, "--max-results");
  EXPECT_ERROR(td.Take(1), kLimitExceeded, "--max-results");
  EXPECT_OK(td.Take(100, {.save_as = "saved"}));
  EXPECT_EQ(server.UsedBytes(), 7000);
}

TEST(Limits, AppendedStringsCountUntilTheyAreDeleted) {
  const TestServer server("cpu", {.limits = {.max_metadata_bytes = 2 << 20}});
  const TensorDict row = Dict({{"s", Strings({std::string(10'000, 's')})}}, {1});
  int64_t rows = 0;
  while (rows < 200 && server.client().Append("td", row).ok()) ++rows;
  EXPECT_THAT(rows, testing::AllOf(testing::Gt(90), testing::Lt(105)));
  EXPECT_EQ(server.client()["td"].Fetch().value().batch_size(), Shape{rows});
  ASSERT_OK(server.client().Delete("td"));
  EXPECT_TRUE(Eventually([&] { return server.client().GetStatus()->metadata_bytes == 0; }));
}

TEST(Limits, StalledStreamsHoldNoWorkerAndNoPinnedBufferAndCanGoOn) {
  const TestServer server("sim:0", {.workers = 1});
  Stalling slow(server);
  slow.StartDownload(server.Put(Large(), "large").name());
  slow.Upload(3);
  EXPECT_TRUE(
      Eventually([&] { return server.UsedBytes() == 128 << 20 && PinnedBuffersInUse() == 0; }));
  EXPECT_SAME(server.Put(Small()).Fetch(), Small());
  slow.Upload(INT_MAX);
  EXPECT_OK(slow.FinishUpload());
  EXPECT_SAME(slow.FinishDownload(), Large());
  EXPECT_SAME(server.client()["uploaded"].Fetch(), Large());
}

TEST(Limits, IdleStreamsAreEndedAndFreeWhatTheyHeld) {
  FakeClock clock;
  const TestServer server("sim:0", {.clock = clock.AsFunction()});
  Stalling idle(server);
  idle.StartDownload(server.Put(Large(), "large").name());
  ASSERT_OK(server.client().Delete("large"));
  idle.Upload(3);
  ASSERT_TRUE(Eventually([&] { return server.UsedBytes() == 128 << 20; }));
  EXPECT_TRUE(Eventually([&] {
    clock.Advance(absl::Minutes(2));
    return server.UsedBytes() == 0;
  }));
  EXPECT_ERROR(idle.FinishUpload(), kLimitExceeded, "idle for 2m (--idle-timeout)");
  EXPECT_TRUE(absl::IsCancelled(idle.FinishDownload().status()));
  EXPECT_SAME(server.Put(Small()).Fetch(), Small());
}

TEST(Limits, ListeningBeyondLoopbackNeedsAuthenticationOrConsent) {
  for (const char* listen : {"0.0.0.0:1", "[::]:1", "10.0.0.1:1", "127.example.org:1"}) {
    EXPECT_ERROR(ServerOptions{.listen = listen}.Validate(), kInvalidValue, "--insecure");
    EXPECT_ERROR((ServerOptions{.listen = listen, .tls_cert = "c", .tls_key = "k"}.Validate()),
                 kInvalidValue, "--insecure");
    EXPECT_OK((ServerOptions{.listen = listen, .insecure = true}.Validate()));
    EXPECT_OK((ServerOptions{.listen = listen, .auth_tokens = "file"}.Validate()));
    EXPECT_OK(
        (ServerOptions{.listen = listen, .tls_cert = "c", .tls_key = "k", .tls_client_ca = "a"}
             .Validate()));
  }
  for (const char* listen : {"localhost:1", "127.0.0.2:1", "[::1]:1", "unix:socket"})
    EXPECT_OK(ServerOptions{.listen = listen}.Validate());
}

TEST(LaneTickets, AreGoodOnceAndForTenSeconds) {
  LaneTickets tickets;
  tickets.Offer(/*direct_port=*/1, "");
  const absl::Time now = absl::UnixEpoch();
  const std::string timely = WordFor("direct", tickets.Issue(Rights::kReadWrite, now)->ticket());
  const std::string late = WordFor("direct", tickets.Issue(Rights::kReadWrite, now)->ticket());
  EXPECT_TRUE(tickets.Redeem(timely, now + absl::Seconds(9)).has_value());
  EXPECT_FALSE(tickets.Redeem(timely, now + absl::Seconds(9)).has_value());
  EXPECT_FALSE(tickets.Redeem(late, now + absl::Seconds(10)).has_value());
}

}  // namespace
}  // namespace tdserve
