#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "tests/support/test_server.h"

namespace tdserve {
namespace {

TensorDict Sample() {
  return Dict({{"uid", Strings({"b", "a", "b"})}, {{"next", "reward"}, Longs({1, 2, 3})}}, {3});
}

class ClientTest : public ServerTest {};
ON_EACH_DEVICE(ClientTest);

TEST_P(ClientTest, NamesCanBeListedTestedAndDeleted) {
  for (int i = 0; i < 1005; ++i) Put(Dict({}), absl::StrCat("n", 10'000 + i));
  Put(Sample(), "a/../b\n");
  const std::vector<TensorDictInfo> infos = client().List().value();
  ASSERT_EQ(infos.size(), 1006);
  EXPECT_EQ(infos[0].name, "a/../b\n");
  EXPECT_EQ(infos[0].tensor_bytes, 24);
  EXPECT_EQ(infos[0].device, GetParam());
  EXPECT_EQ(infos.back().name, "n11004");
  EXPECT_TRUE(client().Contains("n10000").value());
  EXPECT_OK(client().Delete("n10000"));
  EXPECT_FALSE(client().Contains("n10000").value());
  EXPECT_ERROR(client().Delete("n10000"), kNameNotFound, R"("n10000")");
  EXPECT_ERROR(client().Put("\xff", Dict({})), kInvalidValue, "not UTF-8");
}

TEST_P(ClientTest, ANameIsLiveAndASnapshotIsPinned) {
  const RemoteTensorDict td = Put(Sample());
  const uint64_t version = td.Stat()->version;
  const RemoteTensorDict pinned = td.Snapshot().value();
  const RemoteTensorDict view = td.At("next").Index(0);
  const uint64_t next =
      td.Set({"next", "reward"}, Longs({7, 8, 9}), {.expected_version = version}).value();
  EXPECT_EQ(td.Stat()->version, next);
  EXPECT_SAME(view.GetTensor("reward"), Scalar(7));
  EXPECT_EQ(pinned.Stat()->version, version);
  EXPECT_SAME(pinned.Fetch(), Sample());
  EXPECT_ERROR(td.Delete("uid", {.expected_version = version}), kVersionConflict,
               absl::StrCat("found version ", next));
}

TEST_P(ClientTest, WritingToAResultLeavesItsSourceAlone) {
  const RemoteTensorDict td = Put(Sample());
  const RemoteTensorDict gathered = td.Index(RowIndex::Rows({0, 0, 1})).Snapshot().value();
  ASSERT_OK(gathered.Set("uid", Strings({"x", "y", "z"})));
  const auto parts = td.SplitKeys({KeySet::Keys({"next"})}).value();
  ASSERT_OK(parts[0].Delete({"next", "reward"}));
  EXPECT_SAME(gathered.GetNonTensor("uid"), Strings({"x", "y", "z"}));
  EXPECT_SAME(td.Fetch(), Sample());
}

TEST_P(ClientTest, ViewsAreReadOnly) {
  const RemoteTensorDict view = Put(Sample()).At("next");
  EXPECT_ERROR(view.Set("x", Longs({1, 2, 3})), kReadOnly, "read-only");
  EXPECT_ERROR(view.FlattenKeysInPlace(), kReadOnly, "read-only");
  EXPECT_ERROR(view.Lock(), kReadOnly, "read-only");
  EXPECT_ERROR(view.WithFlattenedKeys(
                   [](const RemoteTensorDict& flat) { return flat.Delete("reward").status(); }),
               kReadOnly, "read-only");
}

TEST_P(ClientTest, AResultLivesExactlyAsLongAsItsHandlesAndViews) {
  std::optional<RemoteTensorDict> group = Put(Sample()).GroupBy("uid").value().groups[1];
  ASSERT_OK(client().Delete("td"));
  EXPECT_TRUE(Eventually([&] { return server().ResultCount() == 1; }));
  EXPECT_SAME(group->GetTensor({"next", "reward"}), Longs({1, 3}));
  const RemoteTensorDict saved = group->SaveAs("kept").value();
  group.reset();
  client().WaitForReleases(absl::Minutes(1));
  EXPECT_EQ(server().ResultCount(), 0);
  EXPECT_SAME(saved.GetNonTensor("uid"), Strings({"b", "b"}));
  ASSERT_OK(client().Delete("kept"));
  EXPECT_TRUE(Eventually([&] { return server().UsedBytes() == 0; }));
}

TEST_P(ClientTest, AnIdleHandleRenewsItsResult) {
  // The server sees time pass a fifth as fast, so a loaded machine may miss many renewals.
  const absl::Time start = absl::Now();
  const auto slow_clock = [start] { return start + ((absl::Now() - start) / 5); };
  const TestServer brief(GetParam(), {.result_ttl = absl::Milliseconds(200), .clock = slow_clock});
  const RemoteTensorDict result = brief.Put(Sample()).Snapshot().value();
  ASSERT_OK(brief.client().Put("timer", Dict({}), {.ttl = absl::Milliseconds(250)}));
  ASSERT_TRUE(Eventually([&] { return !brief.client().Contains("timer").value(); }));
  EXPECT_SAME(result.Fetch(), Sample());
}

TEST_P(ClientTest, ALockHoldsForAllClientsButIsNotUploaded) {
  TensorDict local = Sample();
  local.Lock();
  const RemoteTensorDict td = Put(local);
  EXPECT_FALSE(td.Stat()->is_locked);
  ASSERT_OK(td.Lock());
  const Client other = Client::Connect(server().address()).value();
  EXPECT_ERROR(other.Put("td", Dict({})), kLocked, "locked");
  EXPECT_OK(other["td"].Snapshot()->Delete("uid"));
  ASSERT_OK(other["td"].Unlock());
  EXPECT_OK(td.Delete("uid"));
  ASSERT_OK(td.Lock());
  EXPECT_OK(other.Delete("td"));
}

TEST_P(ClientTest, PredicatesSeeOneVersionAndAnInPlaceSplitNoticesAnother) {
  const RemoteTensorDict td = Put(Sample());
  const KeySet overwrites = KeySet::Where([&](const EntryInfo&) {
    Put(Dict({{"new", Scalar(1)}}));
    return true;
  });
  EXPECT_SAME(td.SplitKeys({overwrites}).value()[0].Fetch(), Sample().Select({"next"}));
  EXPECT_ERROR(td.SplitKeysInPlace({overwrites}), kVersionConflict, "expected version");
  EXPECT_SAME(td.Fetch(), Dict({{"new", Scalar(1)}}));
}

TEST_P(ClientTest, TensorsComeFromAndGoToTheCallersDevice) {
  const TensorDict td =
      Dict({{"x", Counting({600'000}).view({2, -1})}, {"j", Jagged({{1}, {2, 3}})}}, {2});
  const TensorDict fetched = Put(td.To(SimDevice()).value()).Fetch({.device = SimDevice()}).value();
  EXPECT_EQ(fetched.GetTensor("x")->device(), SimDevice());
  EXPECT_SAME(fetched, td);
}

TEST_P(ClientTest, AHundredThousandKeysGroupsAndStringsFitAStockMessageLimit) {
  constexpr int64_t kCount = 100'000;
  std::vector<std::string> names;
  TensorDict wide;
  const at::Tensor leaf = Scalar(1);
  for (int64_t i = 0; i < kCount; ++i) {
    names.push_back(absl::StrCat("layer.", kCount + i, ".", std::string(60, 'w')));
    ASSERT_OK(wide.Set(names.back(), leaf));
  }
  const RemoteTensorDict keyed = Put(wide);
  const std::vector<NestedKey> keys = keyed.Keys().List().value();
  EXPECT_TRUE(keys == wide.Keys().List());
  EXPECT_EQ(keyed.UnflattenKeys()->Describe()->entries.size(), (2 * kCount) + 1);
  EXPECT_EQ(keyed.SplitKeys({KeySet::Keys(keys)})->at(0).Fetch()->Keys().List().size(), kCount);
  const Traffic before = client().traffic();
  EXPECT_TRUE(keyed.Keys().Contains(keys.back()).value());
  EXPECT_LT(client().traffic().received_bytes - before.received_bytes, 10);

  const RemoteGrouped grouped =
      Put(Dict({{"uid", Strings(names)}}, {kCount})).GroupBy("uid").value();
  ASSERT_EQ(grouped.groups.size(), kCount);
  EXPECT_TRUE(Dump(grouped.values) == Dump(Strings(names)));
  EXPECT_SAME(grouped.Fetch().value()[kCount - 1], Dict({{"uid", Strings({names.back()})}}, {1}));
}

TEST_P(ClientTest, ConcurrentReadersNeverSeeTwoVersionsAtOnce) {
  const auto all = [](int64_t value) {
    return Dict({{"a", at::full({400'000}, value, at::kLong)},
                 {"b", Scalar(value)},
                 {"s", NonTensor::Shared(value)}});
  };
  const RemoteTensorDict td = Put(all(0));
  std::vector<std::jthread> threads;
  for (int64_t thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&, thread] {
      for (int64_t i = 0; i < 15; ++i) Put(all((thread * 100) + i));
    });
    threads.emplace_back([&] {
      for (int i = 0; i < 15; ++i) {
        const TensorDict seen = td.Fetch().value();
        EXPECT_SAME(seen, all(seen.GetTensor("b")->item<int64_t>()));
      }
    });
  }
}

TEST_P(ClientTest, AStopTokenCancelsAnUploadHalfWay) {
  const std::stop_source stop;
  std::vector<int64_t> reported;
  const CallOptions call{.stop_token = stop.get_token(),
                         .on_progress = [&](int64_t done, int64_t total) {
                           reported = {done, total};
                           stop.request_stop();
                         }};
  EXPECT_TRUE(absl::IsCancelled(
      client().Put("td", Dict({{"x", Counting({1 << 20})}}), {.call = call}).status()));
  EXPECT_THAT(reported, testing::ElementsAre(1 << 20, 8 << 20));
  EXPECT_FALSE(client().Contains("td").value());
  EXPECT_TRUE(absl::IsCancelled(client().List(call).status()));
  EXPECT_TRUE(absl::IsCancelled(client().Put("td", Sample(), {.call = call}).status()));
}

TEST(Connection, AServerThatIsDownOrSilentFailsTheCall) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof(address);
  ASSERT_EQ(bind(listener, reinterpret_cast<sockaddr*>(&address), length), 0);
  ASSERT_EQ(getsockname(listener, reinterpret_cast<sockaddr*>(&address), &length), 0);
  const std::string target = absl::StrCat("127.0.0.1:", ntohs(address.sin_port));

  const absl::Status refused =
      Client::Connect(target, {.retry_for = absl::Milliseconds(50)})->Put("td", Sample()).status();
  EXPECT_TRUE(absl::IsUnavailable(refused));
  EXPECT_THAT(refused.message(), testing::HasSubstr(target));

  ASSERT_EQ(listen(listener, 8), 0);
  const Client client = Client::Connect(target).value();
  const CallOptions impatient{.idle_timeout = absl::Milliseconds(50)};
  EXPECT_EQ(client["td"].Fetch({.call = impatient}).status(),
            absl::DeadlineExceededError("no progress for 50ms"));
  EXPECT_TRUE(absl::IsDeadlineExceeded(client.Put("td", Sample(), {.call = impatient}).status()));
  EXPECT_TRUE(absl::IsDeadlineExceeded(
      client.List({.deadline = absl::Now() + absl::Milliseconds(50)}).status()));
  close(listener);
}

}  // namespace
}  // namespace tdserve
