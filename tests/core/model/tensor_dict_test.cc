// What only a local TensorDict can show: value semantics, shared storage and the typed getters.

#include <ATen/ops/randint.h>

#include "core/base/text.h"
#include "core/device/bulk_copy.h"
#include "core/device/device.h"
#include "core/memory/memory.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

class Local : public DeviceTest {};
ON_EACH_DEVICE(Local);

TEST_P(Local, ChangingACopyLeavesTheOriginalAlone) {
  const TensorDict original = OnDevice(Dict({{{"n", "s"}, Strings({"a", "b"})}}, {2}));
  TensorDict copy = original;
  TensorDict gathered = original.Index(RowIndex::Rows({0, 0, 1})).value();
  ASSERT_OK(copy.Delete({"n", "s"}));
  ASSERT_OK(gathered.Set({"n", "s"}, Strings({"x", "y", "z"})));
  EXPECT_SAME(original, Dict({{{"n", "s"}, Strings({"a", "b"})}}, {2}));
}

TEST_P(Local, KeyOperationsShareTheLeaves) {
  const TensorDict td = OnDevice(Dict({{"a.b", Counting({4})}}, {4}));
  const at::Tensor leaf = td.GetTensor("a.b").value();
  const TensorDict nested = td.UnflattenKeys().value();
  EXPECT_TRUE(nested.GetTensor({"a", "b"})->is_same(leaf));
  EXPECT_EQ(nested.At("a")->device(), device());
  EXPECT_TRUE(nested.FlattenKeys()->GetTensor("a.b")->is_same(leaf));
  EXPECT_TRUE(td.SplitKeys({KeySet::Keys({"a.b"})})->at(0).GetTensor("a.b")->is_same(leaf));
  EXPECT_TRUE(td.Index(Slice{1, 3})->GetTensor("a.b")->is_alias_of(leaf));
  EXPECT_FALSE(Stack({td}).GetTensor("a.b")->is_alias_of(leaf));
}

TEST_P(Local, GroupsAreViewsOfOneGather) {
  const Grouped grouped = OnDevice(Dict({{"k", Longs({2, 0, 2})}}, {3})).GroupBy("k").value();
  EXPECT_THAT(grouped.groups.offsets(), testing::ElementsAre(0, 1, 3));
  for (const TensorDict& group : grouped.groups) {
    EXPECT_TRUE(group.GetTensor("k")->is_alias_of(grouped.groups.rows().GetTensor("k").value()));
  }
}

TEST_P(Local, EntriesMoveToTheTensorDictsDevice) {
  TensorDict td = TensorDict::Create({1}, {.device = device()}).value();
  ASSERT_OK(td.Set("n", Dict({{"x", Longs({1})}, {"j", Jagged({{1}})}})));
  EXPECT_EQ(td.GetTensor({"n", "x"})->device(), device());
  EXPECT_EQ(td.GetJagged({"n", "j"})->values().device(), device());
  EXPECT_TRUE(td.GetJagged({"n", "j"})->offsets().is_cpu());
}

TEST_P(Local, TheBudgetCountsStoragesWhileTheyLive) {
  const MemoryBudget budget(800, 800);
  at::Tensor view;
  {
    const MemoryBudget::Scope writing(budget, MemoryBudget::Use::kWrite);
    view = Allocate({700}, at::kByte, device()).value().narrow(0, 0, 1);
    EXPECT_ERROR(Allocate({1}, at::kByte, device()), kOutOfMemory,
                 device().is_cpu() ? "--max-host-bytes" : "--max-bytes");
    const MemoryBudget::Scope reading(budget, MemoryBudget::Use::kRead);
    EXPECT_OK(Allocate({100}, at::kByte, device()));
    EXPECT_ERROR(Allocate({101}, at::kByte, device()), kOutOfMemory, "700 B are in use");
  }
  EXPECT_EQ(budget.used_bytes(device()), 700);
  view.reset();
  EXPECT_EQ(budget.used_bytes(device()), 0);
}

TEST_P(Local, BulkCopyMatchesCopyingPieceByPiece) {
  for (const auto dtype : {at::kByte, at::kShort, at::kLong}) {
    const at::Tensor source = at::randint(100, {300, 7, 5}, dtype);
    const at::Tensor on_device = source.to(device());
    const at::Tensor expected = at::zeros({300, 5, 8}, dtype);
    const at::Tensor actual = expected.to(device(), dtype, false, /*copy=*/true);
    BulkCopy copy(actual);
    for (int64_t i = 0; i < 300; ++i) {
      const auto from = [&](const at::Tensor& all) {
        return all[(i * 7) % 300].t().narrow(1, 0, i % 8);
      };
      const auto to = [&](const at::Tensor& all) { return all[i].narrow(1, 1, i % 8); };
      to(expected).copy_(from(source));
      copy.Add(from(on_device), Region::Of(to(actual)));
    }
    copy.Flush();
    EXPECT_SAME(actual, expected);
  }
}

TEST(BulkCopy, OneOddRangeDoesNotMultiplyTheScratchMemory) {
  std::vector<int64_t> offsets;
  std::vector<int64_t> reversed;
  for (int64_t row = 0; row < 8192; ++row) {
    offsets.push_back(row == 0 ? 0 : (row + 1) * 4096);
    reversed.push_back(8191 - row);
  }
  offsets.insert(offsets.begin() + 1, 4095);
  const at::Tensor values = at::zeros({offsets.back()}, at::kBool);
  const TensorDict td = Dict({{"x", JaggedTensor::Create(values, Longs(offsets)).value()}}, {8192})
                            .To(SimDevice())
                            .value();
  sim::SetCapacity(sim::AllocatedBytes() + (128 << 20));
  EXPECT_OK(td.Index(RowIndex::Rows(reversed)));
  sim::SetCapacity(sim::kDefaultCapacity);
}

TEST(TensorDict, TypedGettersTellMissingFromWrongKind) {
  const TensorDict td = Dict({{{"n", "x"}, Scalar(1)}});
  EXPECT_ERROR(td.GetTensor("q"), kKeyNotFound, R"(key "q" not found)");
  EXPECT_ERROR(td.GetTensor({"n", "x", "y"}), kKeyNotFound, "");
  EXPECT_ERROR(td.GetTensor("n"), kWrongType, "holds a tensordict, not a tensor");
  EXPECT_ERROR(td.At({"n", "x"}), kWrongType, "got a tensor");
  EXPECT_TRUE(absl::IsNotFound(td.GetNonTensor("q").status()));
  EXPECT_TRUE(absl::IsFailedPrecondition(td.GetJagged({"n", "x"}).status()));
}

TEST(TensorDict, FactoriesRefuseBadShapesAndNames) {
  EXPECT_ERROR(TensorDict::Create({-1}), kInvalidValue, "negative");
  EXPECT_ERROR(TensorDict::Create({1LL << 40, 1LL << 40}), kInvalidValue, "overflows");
  EXPECT_ERROR(TensorDict::Create({1, 1}, {.names = {"a", "a"}}), kInvalidValue, "repeat");
  EXPECT_ERROR(TensorDict::Create({1, 1}, {.names = {"a"}}), kInvalidValue, "needs 2");
  EXPECT_ERROR(TensorDict::LazyStack({}), kIncompatible, "needs a member");
  EXPECT_ERROR(TensorDict::LazyStack({Dict({}), Dict({}, {1})}), kIncompatible, "[] and [1]");
  EXPECT_ERROR(TensorDict::LazyStack({Dict({})}, 1), kIncompatible, "dimension 1");
  EXPECT_ERROR(NonTensor::Stack({1, 2}, {3}), kIncompatible, "needs 3");
  EXPECT_ERROR(JaggedTensor::Create(Counting({3}), Longs({0, 2, 1, 3})), kIncompatible,
               "rise from 0 to 3");
  EXPECT_ERROR(RowIndex::FromTensor(Floats({1})), kIndexOutOfRange, "float32");
}

TEST(TensorDict, IndexTensorsPickRows) {
  const TensorDict td = Dict({{"x", Longs({5, 6})}}, {2});
  const auto pick = [&](const at::Tensor& index) {
    return td.Index(RowIndex::FromTensor(index).value())->GetTensor("x");
  };
  EXPECT_SAME(pick(Scalar(1)), Scalar(6));
  EXPECT_SAME(pick(Longs({1, 0}).to(at::kInt)), Longs({6, 5}));
  EXPECT_SAME(pick(Longs({1, 0}).to(at::kBool)), Longs({5}));
  EXPECT_SAME(pick(Longs({1, 0}).to(at::kByte)), Longs({5}));
}

TEST(TensorDict, OrderSurvivesManyInsertionsAndRemovals) {
  TensorDict td;
  std::vector<NestedKey> expected;
  for (int64_t i = 0; i < 500; ++i) {
    const NestedKey key = absl::StrCat((i * i) % 23);
    if (std::erase(expected, key) > 0) {
      ASSERT_OK(td.Delete(key));
    } else {
      ASSERT_OK(td.Set(key, Scalar(i)));
      expected.push_back(key);
    }
    ASSERT_EQ(td.Keys().List(), expected);
  }
}

TEST(Device, AbsentOnesAreErrorsThatSayWhy) {
  EXPECT_EQ(OpenDevice("cpu:0").value(), c10::Device(c10::kCPU));
  EXPECT_EQ(OpenDevice("sim").value(), SimDevice());
  EXPECT_ERROR(OpenDevice("sim:7"), kInvalidValue, "there are only 2");
  EXPECT_ERROR(OpenDevice("cuda:99"), kInvalidValue, "cuda:99 is not available");
  EXPECT_ERROR(OpenDevice("gpu"), kInvalidValue, "expected auto, cpu or cuda:N");
}

TEST(Text, ControlCharactersAreEscapedAndCutsKeepCharactersWhole) {
  EXPECT_EQ(Quote("é\x1b[0m\"\xc2\x9b\xff"), R"("é\x1b[0m\"\xc2\x9b\xff")");
  EXPECT_EQ(Abbreviate("aéz", 2), "a...");
}

TEST(KeysView, TwoPassesAtOnceDoNotDisturbEachOther) {
  static_assert(std::ranges::input_range<KeysView>);
  const TensorDict td = Dict({{"a", Scalar(1)}, {"b", Scalar(2)}});
  const KeysView keys = td.Keys();
  std::string pairs;
  for (const NestedKey& first : keys) {
    for (const NestedKey& second : keys) pairs += first.Join(".") + second.Join(".") + " ";
  }
  EXPECT_EQ(pairs, "aa ab ba bb ");
}

TEST(HostMemory, ALargeBlockIsUsedAgainOnlyOnceItIsFree) {
  const auto allocate = [](int64_t mib) {
    return Allocate({mib << 20}, at::kByte, at::kCPU).value();
  };
  at::Tensor first = allocate(17).fill_(1);
  const void* address = first.const_data_ptr();
  const at::Tensor second = allocate(17).fill_(2);
  EXPECT_EQ(first.max().item<int>(), 1);
  first.reset();
  at::Tensor third = allocate(16).fill_(3);
  EXPECT_EQ(third.const_data_ptr(), address);
  EXPECT_EQ(third.resize_({40 << 20}).narrow(0, 0, 16 << 20).min().item<int>(), 3);
}

}  // namespace
}  // namespace tdserve
