// What each call costs on the device, from the simulated device's counters.

#include "core/base/names.h"
#include "core/device/staging.h"
#include "tdserve/safetensors.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

template <typename Call>
sim::Counters CostOf(const Call& call) {
  sim::TakeCounters();
  EXPECT_OK(call());
  return sim::TakeCounters();
}

void ExpectUntouched(const sim::Counters& cost) {
  EXPECT_EQ(cost.host_to_device_bytes + cost.device_to_host_bytes, 0);
  EXPECT_EQ(cost.transfers + cost.syncs + cost.kernels, 0);
}

void ExpectNoMoreWaiting(const sim::Counters& many, const sim::Counters& few) {
  EXPECT_GT(few.transfers, 0);
  EXPECT_LE(many.transfers, few.transfers);
  EXPECT_LE(many.syncs, few.syncs);
}

TensorDict Rollouts() {
  return Dict({{"uid", Counting({1000}).remainder(7)},
               {"next.reward", Counting({1000}, at::kFloat)},
               {"pixels", at::zeros({1000, 5000}, at::kByte)}},
              {1000});
}

// Tensors of `total_bytes` together, with a string after each.
TensorDict ManyLeaves(int64_t count, int64_t total_bytes) {
  TensorDict td = Dict({}, {2});
  for (int64_t i = 0; i < count; ++i) {
    EXPECT_OK(
        td.Set(absl::StrCat("t", i), at::full({2, total_bytes / count / 2}, i % 100, at::kByte)));
    EXPECT_OK(td.Set(absl::StrCat("s", i), NonTensor::Shared(i)));
  }
  return td;
}

// `rows` rollouts with the same number of tokens in all, so that only the number of rows varies.
TensorDict RaggedRollouts(int64_t rows, bool lazy) {
  const int64_t mean = 200'000 / rows;
  std::vector<int64_t> offsets = {0};
  std::vector<NonTensorValue> uids;
  for (int64_t row = 0; row < rows; ++row) {
    offsets.push_back(offsets.back() + (row % 2 == 0 ? mean / 2 : mean + (mean / 2)));
    uids.emplace_back(absl::StrCat("uid", row % 100));
  }
  const JaggedTensor tokens =
      JaggedTensor::Create(Counting({200'000}, at::kShort), Longs(offsets)).value();
  const TensorDict dense = Dict({{"tokens", tokens},
                                 {"uid", NonTensor::Stack(uids)},
                                 {"group", Counting({rows}).remainder(100).to(at::kByte)}},
                                {rows});
  if (!lazy) return dense;
  TensorDict stack = Stack(std::vector<TensorDict>(rows));
  EXPECT_OK(stack.Update(dense));
  return stack;
}

class DeviceTraffic : public testing::Test {
 protected:
  // It stands still, since a stream that seems slow gives up its buffers, which costs a sync.
  FakeClock clock_;
  TestServer server_{"sim:0", {.clock = clock_.AsFunction()}};
};

TEST_F(DeviceTraffic, KeyOperationsAndMetadataMoveNoBytes) {
  const RemoteTensorDict td = server_.Put(Rollouts());
  ExpectUntouched(CostOf([&] { return td.Keys({.include_nested = true, .sort = true}).List(); }));
  ExpectUntouched(CostOf([&] { return td.Keys().Contains("uid"); }));
  ExpectUntouched(CostOf([&] { return td.SplitKeys({KeySet::Keys({"pixels"})}); }));
  ExpectUntouched(
      CostOf([&] { return td.SplitKeys({KeySet::Where([](const EntryInfo&) { return true; })}); }));
  ExpectUntouched(CostOf([&] { return td.UnflattenKeys()->FlattenKeys(); }));
  ExpectUntouched(CostOf([&] { return td.Snapshot()->SaveAs("copy"); }));
  ExpectUntouched(CostOf([&] { return td.Index(RowIndex::Rows({5, 1})).Describe(); }));
}

TEST_F(DeviceTraffic, GroupByBringsOnlyTheValuesAndCountsToTheHost) {
  const RemoteTensorDict td = server_.Put(Rollouts());
  const sim::Counters cost = CostOf([&] { return td.GroupBy("uid"); });
  EXPECT_EQ(cost.device_to_host_bytes, (7 * 8) + (7 * 8));
  EXPECT_EQ(cost.host_to_device_bytes, 0);
}

TEST_F(DeviceTraffic, GetMovesOnlyWhatWasAskedFor) {
  const RemoteTensorDict td = server_.Put(Rollouts());
  EXPECT_EQ(CostOf([&] { return td.GetTensor("next.reward"); }).device_to_host_bytes, 4000);
  EXPECT_EQ(
      CostOf([&] { return td.Index(Slice{10, 13}).GetTensor("pixels"); }).device_to_host_bytes,
      15'000);
  EXPECT_EQ(
      CostOf([&] { return td.Index(Slice{.step = 2}).GetTensor("uid"); }).device_to_host_bytes,
      4000);
}

TEST_F(DeviceTraffic, ColumnsAreNarrowedBeforeRowsAreGathered) {
  const RemoteTensorDict rows =
      server_.Put(Rollouts().UnflattenKeys().value()).Index(RowIndex::Rows({9, 2, 9}));
  for (const sim::Counters& cost :
       {CostOf([&] { return rows.GetTensor({"next", "reward"}); }),
        CostOf([&] { return rows.At("next").Fetch(); }),
        CostOf([&] { return rows.Select({"next"}).Fetch(); }),
        CostOf([&] { return rows.Exclude({"pixels", "uid"}).Fetch(); })}) {
    EXPECT_EQ(cost.kernels, 1);
    EXPECT_EQ(cost.device_to_host_bytes, 12);
  }
}

TEST_F(DeviceTraffic, AThousandSmallLeavesWaitNoMoreThanTen) {
  for (const int64_t total_bytes : {100'000, 1'002'000, 30'000'000}) {
    SCOPED_TRACE(total_bytes);
    const TensorDict few = ManyLeaves(10, total_bytes);
    const TensorDict many = ManyLeaves(1000, total_bytes);
    const Client& client = server_.client();
    ExpectNoMoreWaiting(CostOf([&] { return client.Put("many", many); }),
                        CostOf([&] { return client.Put("few", few); }));
    ExpectNoMoreWaiting(CostOf([&] { return client["many"].Fetch(); }),
                        CostOf([&] { return client["few"].Fetch(); }));
    for (const RowIndex& rows : {RowIndex(1), RowIndex::Rows({1, 0})}) {
      ExpectNoMoreWaiting(CostOf([&] { return client["many"].Index(rows).Fetch(); }),
                          CostOf([&] { return client["few"].Index(rows).Fetch(); }));
    }
    EXPECT_SAME(client["many"].Index(1).Fetch(), many.Index(1));
  }
}

TEST_F(DeviceTraffic, TenTimesTheRaggedRowsCostNoMoreTransfersSyncsOrKernels) {
  for (const bool lazy : {false, true}) {
    const auto costs = [&](int64_t rows) {
      const TensorDict source = RaggedRollouts(rows, lazy);
      const RemoteTensorDict td = server_.client()["td"];
      return std::vector{CostOf([&] { return server_.client().Put("td", source); }),
                         CostOf([&] { return td.Fetch(); }),
                         CostOf([&] { return td.GetPadded("tokens"); }),
                         CostOf([&] { return td.Get("tokens", {.as = GetAs::kList}); }),
                         CostOf([&] { return td.GetJagged("tokens"); }),
                         CostOf([&] { return td.GroupBy("uid")->Fetch(); }),
                         CostOf([&] { return td.GroupBy("group")->Fetch(); })};
    };
    const std::vector<sim::Counters> few = costs(10'000);
    const std::vector<sim::Counters> many = costs(100'000);
    for (size_t call = 0; call < few.size(); ++call) {
      SCOPED_TRACE(absl::StrCat(lazy ? "lazy" : "jagged", ", call ", call));
      ExpectNoMoreWaiting(many[call], few[call]);
      EXPECT_LE(many[call].kernels, few[call].kernels);
    }
  }
}

TEST_F(DeviceTraffic, ReadingAnAppendedNameCostsAtMostThreeTimesWhatAPutOneDoes) {
  TensorDict all = RaggedRollouts(50'000, /*lazy=*/false);
  for (const int64_t width : {1, 3, 17, 100, 256})
    ASSERT_OK(all.Set(absl::StrCat("dense", width), Counting({50'000, width}, at::kFloat)));
  const RemoteTensorDict put = server_.Put(all, "put");
  for (int64_t start = 0; start < 50'000; start += 40)
    ASSERT_OK(server_.client().Append("appended", all.Index(Slice{start, start + 40}).value()));
  const auto costs = [](const RemoteTensorDict& td) {
    return std::vector{CostOf([&] { return td.Sample(256); }),
                       CostOf([&] { return td.Select({"dense17"}).Sample(256); }),
                       CostOf([&] { return td.Sample(20'000); }),
                       CostOf([&] { return td.Fetch(); }),
                       CostOf([&] { return td.FetchPadded(); }),
                       CostOf([&] { return td.GetTensor("dense1"); }),
                       CostOf([&] { return td.GetPadded("tokens"); }),
                       CostOf([&] { return td.Index(Slice{.step = 7}).Fetch(); }),
                       CostOf([&] { return td.GroupBy("uid")->Fetch(); }),
                       CostOf([&] { return td.GroupBy("group")->Fetch(); })};
  };
  const auto total = [](const sim::Counters& cost) {
    return cost.transfers + cost.syncs + cost.kernels;
  };
  const std::vector<sim::Counters> after_put = costs(put);
  const std::vector<sim::Counters> after_appends = costs(server_.client()["appended"]);
  for (size_t call = 0; call < after_put.size(); ++call) {
    EXPECT_LE(total(after_appends[call]), 3 * total(after_put[call])) << "call " << call;
    RecordProperty(absl::StrCat("call", call),
                   absl::StrCat(total(after_appends[call]), " against ", total(after_put[call])));
  }
  EXPECT_SAME(server_.client()["appended"].FetchPadded()->values, put.FetchPadded()->values);
}

TEST_F(DeviceTraffic, AnOperationOnTheKeysOfAnAppendedAndOverwrittenNameMovesNoBytes) {
  for (int i = 0; i < 3; ++i) ASSERT_OK(server_.client().Append("td", Rollouts()));
  const RemoteTensorDict td = server_.client()["td"];
  ASSERT_OK(td.SetRows(RowIndex::Rows({5, 2500}), Rollouts().Index(Slice{0, 2}).value()));
  ExpectUntouched(CostOf([&] { return td.SplitKeys({KeySet::Keys({"pixels"})}); }));
  ExpectUntouched(CostOf([&] { return td.UnflattenKeys()->FlattenKeys(); }));
  ExpectUntouched(CostOf([&] { return td.Select({"uid"}).SaveAs("copy"); }));
}

TEST(DeviceTrafficOfFiles, SavingAThousandLeavesWaitsNoMoreThanTen) {
  const auto cost = [](int64_t leaves) {
    const TensorDict td = ManyLeaves(leaves, 100'000).To(SimDevice()).value();
    const std::filesystem::path path = testing::TempDir() + RandomId();
    const sim::Counters counters = CostOf([&] { return SaveSafetensors(td, path); });
    EXPECT_SAME(LoadSafetensors(path), td);
    std::filesystem::remove(path);
    return counters;
  };
  ExpectNoMoreWaiting(cost(1000), cost(10));
}

TEST_F(DeviceTraffic, APutMayAskForHostMemory) {
  ExpectUntouched(CostOf(
      [&] { return server_.client().Put("td", Rollouts(), {.placement = Placement::kHost}); }));
  const RemoteTensorDict td = server_.client()["td"];
  ExpectUntouched(CostOf([&] { return td.Set("more", Counting({1000})); }));
  ExpectUntouched(CostOf([&] { return td.GroupBy("uid")->Fetch(); }));
  EXPECT_EQ(td.Stat()->device, "cpu");
  EXPECT_EQ(server_.UsedBytes(), 0);
}

TEST_F(DeviceTraffic, TransfersFallBackToPageableMemoryWhenThePoolIsEmpty) {
  std::vector<StagingBuffer> held;
  do {
    held.push_back(CopyStream(SimDevice()).TakeBuffer());
  } while (held.back()->is_pinned());
  EXPECT_EQ(PinnedBuffersInUse(), 64);
  EXPECT_SAME(server_.Put(Rollouts()).Fetch(), Rollouts());
}

TEST(Staging, ACallHoldsAtMostTwoPinnedBuffers) {
  CopyStream stream(SimDevice());
  const std::vector held = {stream.TakeBuffer(), stream.TakeBuffer(), stream.TakeBuffer()};
  EXPECT_TRUE(held[0]->is_pinned() && held[1]->is_pinned());
  EXPECT_FALSE(held[2]->is_pinned());
}

}  // namespace
}  // namespace tdserve
