// The service as a stock gRPC client sees it.

#include <grpcpp/grpcpp.h>

#include "proto/codec/value_stream.h"
#include "tdserve/v1/service.grpc.pb.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

TensorDict Large() { return Dict({{"x", Counting({8 << 20})}}); }

class Service : public ServerTest {
 protected:
  v1::TensorDictService::Stub& stub() { return *stub_; }

  // Sends the first two chunks of Large(), and then has `end` end the stream.
  template <typename End>
  grpc::Status PutPartly(const End& end) {
    grpc::ClientContext context;
    v1::PutResponse response;
    const auto rpc = stub().Put(&context, &response);
    const auto writer = ValueWriter::Create(Large()).value();
    for (int i = 0; i < 2; ++i) {
      v1::PutRequest request;
      request.set_name("td");
      EXPECT_OK(writer->Next(*request.mutable_value()));
      EXPECT_TRUE(rpc->Write(request));
    }
    EXPECT_TRUE(Eventually([&] { return server().UsedBytes() >= 64 << 20; }));
    end(context, *rpc);
    return rpc->Finish();
  }

  bool ReturnsTo(int64_t used_bytes) {
    return Eventually(
        [&] { return server().UsedBytes() == used_bytes && PinnedBuffersInUse() == 0; });
  }

 private:
  std::unique_ptr<v1::TensorDictService::Stub> stub_ = v1::TensorDictService::NewStub(
      grpc::CreateChannel(server().address(), grpc::InsecureChannelCredentials()));
};
ON_EACH_DEVICE(Service);

TEST_P(Service, ACutOffOrCancelledUploadChangesAndKeepsNothing) {
  const TensorDict old = Dict({{"x", Scalar(1)}});
  const RemoteTensorDict td = Put(old);
  const grpc::Status cut_off = PutPartly([](auto&, auto& rpc) { rpc.WritesDone(); });
  EXPECT_EQ(cut_off.error_code(), grpc::INVALID_ARGUMENT);
  EXPECT_EQ(cut_off.error_message(),
            R"(tensordict "td": the value was cut off after 2097152 of 67108864 bytes)");
  EXPECT_TRUE(ReturnsTo(8));
  EXPECT_EQ(PutPartly([](auto& context, auto&) { context.TryCancel(); }).error_code(),
            grpc::CANCELLED);
  EXPECT_TRUE(ReturnsTo(8));
  EXPECT_SAME(td.Fetch(), old);
}

TEST_P(Service, ADownloadKeepsItsVersionAndAnAbandonedOneFreesIt) {
  for (const bool abandon : {false, true}) {
    Put(Large());
    grpc::ClientContext context;
    v1::FetchRequest request;
    request.mutable_view()->set_name("td");
    const auto rpc = stub().Fetch(&context, request);
    ValueReader reader(c10::kCPU);
    v1::FetchResponse response;
    ASSERT_TRUE(rpc->Read(&response));
    Put(Dict({}));
    if (abandon) {
      context.TryCancel();
    } else {
      do {
        ASSERT_OK(reader.Add(*response.mutable_value()));
      } while (rpc->Read(&response));
      EXPECT_SAME(reader.Finish(), Large());
    }
    while (rpc->Read(&response)) {
    }
    EXPECT_TRUE(rpc->Finish().ok() || abandon);
    EXPECT_TRUE(ReturnsTo(0));
  }
}

TEST_P(Service, ErrorsCarryACodeAReasonAndABoundedMessage) {
  Put(Dict({}));
  grpc::ClientContext context;
  v1::StatRequest request;
  request.mutable_view()->set_name("td");
  v1::Key& key = *request.mutable_view()->add_steps()->mutable_at();
  for (int i = 0; i < 60; ++i) key.add_parts(std::string(1000, 'k'));
  v1::StatResponse response;
  const grpc::Status status = stub().Stat(&context, request, &response);
  EXPECT_EQ(status.error_code(), grpc::NOT_FOUND);
  EXPECT_THAT(status.error_message(), testing::StartsWith(R"(tensordict "td": key ("kkk)"));
  EXPECT_LT(status.error_message().size(), 2100);
  EXPECT_EQ(context.GetServerTrailingMetadata().find("tdserve-reason")->second, "KEY_NOT_FOUND");
}

TEST_P(Service, RequestsThatNoSdkWouldSendAreRefused) {
  Put(Dict({}));
  v1::SplitKeysRequest valid;
  valid.mutable_view()->set_name("td");
  const auto split = [&](const std::function<void(v1::SplitKeysRequest&)>& spoil) {
    v1::SplitKeysRequest request = valid;
    spoil(request);
    grpc::ClientContext context;
    v1::SplitKeysResponse response;
    return stub().SplitKeys(&context, request, &response).error_message();
  };
  using testing::HasSubstr;
  EXPECT_THAT(split([](auto& request) { request.clear_view(); }), HasSubstr("no such tensordict"));
  EXPECT_THAT(split([](auto& request) { request.mutable_view()->add_steps(); }),
              HasSubstr("empty or unknown"));
  EXPECT_THAT(split([](auto& request) { request.add_key_sets()->add_renamed_to(); }),
              HasSubstr("0 keys but 1 new"));
  EXPECT_THAT(split([](auto& request) { request.mutable_default_value(); }),
              HasSubstr("entry_count"));
  EXPECT_THAT(split([](auto& request) {
                request.set_inplace(true);
                request.mutable_view()->add_steps()->mutable_exclude();
              }),
              HasSubstr("read-only"));

  grpc::ClientContext context;
  v1::PutResponse response;
  const auto empty = stub().Put(&context, &response);
  empty->WritesDone();
  EXPECT_EQ(empty->Finish().error_message(), "the upload has no messages");
  EXPECT_EQ(split([](auto&) {}), "");
}

TEST_P(Service, AFullStoreRefusesWritesButCanStillBeRead) {
  const TestServer small(GetParam(), {.limits = {.max_bytes = 8000}});
  const RemoteTensorDict td = small.Put(Dict({{"x", Counting({875})}}, {875}));
  EXPECT_ERROR(small.client().Put("more", Dict({{"x", Scalar(1)}})), kOutOfMemory, "--max-bytes");
  EXPECT_SAME(td.Index(RowIndex::Rows({5, 3})).GetTensor("x"), Longs({5, 3}));
  EXPECT_ERROR(td.GroupBy("x"), kOutOfMemory, "budget");
  EXPECT_OK(td.SaveAs("shares its storage"));
  EXPECT_TRUE(Eventually([&] { return small.UsedBytes() == 7000; }));
}

TEST_P(Service, APaddedResultPastTheBudgetIsRefusedBeforeItIsAllocated) {
  std::vector<std::vector<int64_t>> rows(100'000);
  rows[0].resize(1'000'000);  // Padded, they would take 745 GiB.
  const RemoteTensorDict td = Put(Dict({{"x", Jagged(rows)}}, {100'000}));
  EXPECT_ERROR(td.GetPadded("x"), kOutOfMemory, "745.1 GiB more would exceed the budget");
  EXPECT_ERROR(td.FetchPadded(), kOutOfMemory, "745.1 GiB more would exceed the budget");
  EXPECT_OK(td.GetJagged("x"));
}

TEST_P(Service, TheReadHeadroomIsNotLostToSavedResultsOrNeededForStrings) {
  const TestServer small(GetParam(), {.limits = {.max_bytes = 8000}});
  const NonTensor text = NonTensor::Shared(std::string(2000, 'x'));
  const RemoteTensorDict strings = small.Put(Dict({{"s", text}}), "strings");
  const RemoteTensorDict td = small.Put(Dict({{"x", Counting({875})}}, {875}));
  EXPECT_SAME(strings.Get("s"), text);
  EXPECT_ERROR(td.Index(RowIndex::Rows({0, 1})).Snapshot()->SaveAs("kept"), kOutOfMemory,
               "writes may use");
}

TEST_P(Service, RepeatingLongStringsPastTheBudgetIsRefusedBeforeTheyAreCopied) {
  const NonTensor text = NonTensor::Shared(std::string(10 << 20, 'x'));
  const RowIndex many = RowIndex::Rows(std::vector<int64_t>(1'000'000));
  const TensorDict member = Dict({{"s", text}}, {1'000'000});
  EXPECT_ERROR(Put(Stack({member})).Get("s"), kOutOfMemory, "non-tensor data");
  EXPECT_ERROR(Put(Stack({member})).Index(many).Fetch(), kOutOfMemory, "non-tensor data");
  EXPECT_ERROR(Put(Dict({{"s", NonTensor::Stack({text[0]})}}, {1})).Index(many).Fetch(),
               kOutOfMemory, "non-tensor data");
  EXPECT_ERROR(client().Append("rows", member), kOutOfMemory, "non-tensor data");
}

TEST_P(Service, AViewOfJaggedRowsIsDescribedWithItsRealSizes) {
  const RemoteTensorDict td = Put(Dict({{"x", Jagged({{1, 2}, {3, 4, 5}})}}, {2}));
  for (const RowIndex& rows : {RowIndex(Slice{}), RowIndex::Rows({0, 1})}) {
    EXPECT_EQ(td.Index(rows).Describe()->info.tensor_bytes, 40);
    EXPECT_EQ(td.Index(rows).Index(1).Describe()->entries.at(0).shape, Shape{3});
  }
}

TEST_P(Service, ExpiryFreesMemory) {
  FakeClock clock;
  const TestServer timed(GetParam(), {.clock = clock.AsFunction()});
  const RemoteTensorDict td =
      timed.client().Put("td", Dict({{"x", Scalar(1)}}), {.ttl = absl::Seconds(5)}).value();
  const RemoteTensorDict result = td.Snapshot().value();
  clock.Advance(absl::Hours(1));
  EXPECT_ERROR(td.Fetch(), kNameNotFound, R"(tensordict "td": no such tensordict)");
  EXPECT_ERROR(result.Fetch(), kNameNotFound, "expired");
  EXPECT_TRUE(Eventually([&] { return timed.UsedBytes() == 0; }));
}

TEST(Server, RunningOutOfDeviceMemoryFailsOnlyThatCall) {
  const TestServer server("sim:0");
  sim::SetCapacity(sim::AllocatedBytes() + 1000);
  EXPECT_ERROR(server.client().Put("td", Large()), kOutOfMemory, "out of memory");
  sim::SetCapacity(sim::kDefaultCapacity);
  EXPECT_EQ(server.UsedBytes(), 0);
  EXPECT_SAME(server.Put(Large()).Fetch(), Large());
}

TEST(Server, RefusesBadOptionsAndAnAddressInUse) {
  EXPECT_ERROR(Server::Start({.listen = "7340"}), kInvalidValue, "HOST:PORT");
  EXPECT_ERROR(Server::Start({.listen = "127.0.0.1:70000"}), kInvalidValue, "HOST:PORT");
  EXPECT_ERROR(Server::Start({.listen = "127.0.0.1:0", .device = "sim:5"}), kInvalidValue,
               "not available");
  for (const std::string& listen :
       {std::string("127.0.0.1:0"),
        absl::StrCat("unix:", testing::TempDir(), "tdserve-", getpid())}) {
    const auto first = Server::Start({.listen = listen, .device = "cpu"}).value();
    EXPECT_TRUE(
        absl::IsUnavailable(Server::Start({.listen = first->address(), .device = "cpu"}).status()));
    // A server on a Unix socket has no direct lane to insist on.
    EXPECT_OK(Client::Connect(first->address(), {.transport = Transport::kAuto})->List());
  }
}

}  // namespace
}  // namespace tdserve
