// Calls that must not wait behind others, and retries that come late. A hung simulated device
// stands for a write that takes long.

#include <thread>

#include <absl/cleanup/cleanup.h>
#include <grpcpp/grpcpp.h>

#include "proto/rpc/methods.h"
#include "proto/rpc/transport.h"
#include "tdserve/v1/service.grpc.pb.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

TensorDict RowsOf(int64_t count) { return Dict({{"x", Counting({count})}}, {count}); }

std::unique_ptr<v1::TensorDictService::Stub> StubOf(const TestServer& server) {
  return v1::TensorDictService::NewStub(
      grpc::CreateChannel(server.address(), grpc::InsecureChannelCredentials()));
}

TEST(Queueing, RenewAndReleaseAreAnsweredWhileEveryWorkerIsBusy) {
  const TestServer server("sim:0", {.workers = 1});
  // A lane's calls would not need the worker.
  const Client client = Client::Connect(server.address(), {.transport = Transport::kGrpc}).value();
  const RemoteTensorDict on_device = client.Put("td", RowsOf(4)).value();
  std::jthread reader;
  sim::SetHung(true);
  const absl::Cleanup recover = [] { sim::SetHung(false); };
  reader = std::jthread([&] { EXPECT_OK(on_device.Fetch()); });
  EXPECT_TRUE(Eventually([&] {
    return absl::IsDeadlineExceeded(
        on_device.Stat({.deadline = absl::Now() + absl::Milliseconds(200)}).status());
  }));

  const auto stub = StubOf(server);
  std::array<grpc::ClientContext, 2> contexts;
  for (grpc::ClientContext& context : contexts)
    context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(20)));
  v1::RenewResponse renewed;
  EXPECT_TRUE(stub->Renew(&contexts.at(0), {}, &renewed).ok());
  v1::ReleaseResponse released;
  EXPECT_TRUE(stub->Release(&contexts.at(1), {}, &released).ok());
}

TEST(Queueing, WritersOfOneNameLeaveTheOtherWorkersFree) {
  const TestServer server("sim:0", {.workers = 2});
  const RemoteTensorDict busy = server.Put(RowsOf(4), "busy");
  const RemoteTensorDict other =
      server.client().Put("other", RowsOf(4), {.placement = Placement::kHost}).value();
  std::vector<std::jthread> writers;
  sim::SetHung(true);
  const absl::Cleanup recover = [] { sim::SetHung(false); };
  // Its default goes to the device while it has the name's turn.
  writers.emplace_back([&] {
    EXPECT_OK(busy.SplitKeysInPlace({KeySet::Keys({"absent"})},
                                    {.strict = false, .default_value = Counting({4})}));
  });
  EXPECT_TRUE(Eventually([&] {
    return absl::IsDeadlineExceeded(
        busy.Unlock({.deadline = absl::Now() + absl::Milliseconds(200)}));
  }));
  for (int i = 0; i < 24; ++i) writers.emplace_back([&] { EXPECT_OK(busy.Unlock()); });
  for (int i = 0; i < 200; ++i)
    ASSERT_OK(other.GetTensor("x", {.call = {.deadline = absl::Now() + absl::Seconds(20)}}));
}

TEST(Retries, OneThatComesAfterItsReplyIsGoneIsRefused) {
  FakeClock clock;
  const TestServer server("cpu", {.clock = clock.AsFunction()});
  const RemoteTensorDict queue = server.Put(RowsOf(4));
  EXPECT_EQ(queue.written_version(), queue.Stat()->version);
  const auto take = [&] {
    grpc::ClientContext context;
    context.AddMetadata(kRequestIdHeader, "the one call");
    context.AddMetadata(kCallerHeader, "a suspended client:0");
    v1::TakeRequest request;
    request.set_name("td");
    request.set_count(1);
    v1::TakeResponse response;
    return FromGrpc(StubOf(server)->Take(&context, request, &response), context);
  };
  ASSERT_OK(take());
  clock.Advance(absl::Hours(1));
  EXPECT_TRUE(Eventually([&] { return !take().ok(); }));
  EXPECT_ERROR(take(), kUnknownOutcome, "may have been applied");
  EXPECT_EQ(queue.Stat()->batch_size, Shape{3});
}

TEST(Methods, EachHasItsRulesAndAWriteAppliesOnce) {
  for (const google::protobuf::MethodDescriptor* described : AllMethods()) {
    const google::protobuf::MethodDescriptor& method = *described;
    const v1::CallRules& rules = RulesOf(method);
    EXPECT_EQ(&MethodOf(*method.input_type()), &method);
    EXPECT_NE(rules.needs(), v1::RIGHTS_UNSPECIFIED) << method.name();
    const bool is_idempotent =
        method.options().idempotency_level() == google::protobuf::MethodOptions::IDEMPOTENT;
    EXPECT_TRUE(rules.needs() == v1::RIGHTS_READ || rules.applies_once() || is_idempotent)
        << method.name();
  }
}

}  // namespace
}  // namespace tdserve
