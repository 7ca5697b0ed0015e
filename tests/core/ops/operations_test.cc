// The documented behaviour of keys, get, split_keys and the flattening pair that the conformance
// cases do not reach, locally and through a server.

#include <absl/strings/str_join.h>

#include "core/base/errors.h"
#include "tests/support/subject.h"

namespace tdserve {
namespace {

using testing::ElementsAre;

TensorDict Ragged() {
  return Stack({Dict({{"x", Longs({1})}, {"u", Scalar(7)}}),
                Dict({{"x", Longs({2, 3})}, {"u", Scalar(8)}})});
}

class Operations : public ContractTest {};
IN_EACH_SETTING(Operations);

TEST_P(Operations, TheKeysViewShowsLaterChanges) {
  const auto td = Make(Dict({{"a", Scalar(1)}}));
  const auto list = td->KeysView({});
  ASSERT_OK(td->Set("b", Scalar(2)));
  EXPECT_THAT(list(), ElementsAre("a", "b"));
}

TEST_P(Operations, IsLeafTellsEveryKindApart) {
  const auto td = Make(Dict({{"tensor", Longs({1, 2})},
                             {"jagged", Jagged({{1}, {}})},
                             {"shared", NonTensor::Shared(1)},
                             {"strings", Strings({"a", "b"})},
                             {"dict", Dict({})},
                             {"stack", Ragged()}},
                            {2}));
  const auto only = [&](Kind wanted) {
    return td->KeysView(
        {.leaves_only = true, .is_leaf = [wanted](Kind kind) { return kind == wanted; }})();
  };
  EXPECT_THAT(only(Kind::kTensor), ElementsAre("tensor"));
  EXPECT_THAT(only(Kind::kJaggedTensor), ElementsAre("jagged"));
  EXPECT_THAT(only(Kind::kNonTensorData), ElementsAre("shared"));
  EXPECT_THAT(only(Kind::kNonTensorStack), ElementsAre("strings"));
  EXPECT_THAT(only(Kind::kTensorDict), ElementsAre("dict"));
  EXPECT_THAT(only(Kind::kLazyStack), ElementsAre("stack"));
  EXPECT_THAT(only(Kind::kNone), ElementsAre());
  EXPECT_THAT(td->KeysView({.leaves_only = true})(), ElementsAre("tensor", "jagged"));
}

TEST_P(Operations, GetNamesTheTensorInTheWayAndTheShapesThatDiffer) {
  EXPECT_ERROR(Make(Dict({{{"a", "b"}, Scalar(1)}}))->Get({"a", "b", "c"}, {}), kInvalidValue,
               R"(the tensor ("a", "b"))");
  EXPECT_ERROR(Make(Ragged())->Get("x", {}), kIncompatible, "shapes [1] and [2]");
}

TEST_P(Operations, PaddingStacksScalarsAndRefusesMixedDtypes) {
  EXPECT_SAME(Make(Ragged())->Get("u", {.as = GetAs::kPaddedTensor}), Longs({7, 8}));
  const auto mixed = Make(Stack({Dict({{"x", Longs({1})}}), Dict({{"x", Floats({1, 2})}})}));
  EXPECT_ERROR(mixed->Get("x", {.as = GetAs::kPaddedTensor}), kIncompatible, "int64 and float32");
}

TEST_P(Operations, EveryDtypeCanBeStackedPaddedAndGathered) {
  for (const c10::ScalarType dtype : AllDtypes()) {
    SCOPED_TRACE(dtype);
    // Nothing can be cast to pairs of 4-bit numbers, so they are made from bytes and padded with 0.
    const bool is_packed = dtype == at::kFloat4_e2m1fn_x2;
    const auto as = [&](const std::vector<double>& values) {
      return is_packed ? Floats(values).to(at::kByte).view(dtype) : Floats(values).to(dtype);
    };
    const double pad = is_packed ? 0 : 1;
    std::vector<TensorDict> members(6, Dict({{"x", as({2})}, {"y", as({4})}}));
    members.push_back(Dict({{"x", as({4, 8})}, {"y", as({2})}}));
    const auto stack = Make(Stack(members));
    EXPECT_SAME(stack->Get("y", {}), as({4, 4, 4, 4, 4, 4, 2}).view({7, 1}));
    EXPECT_SAME(stack->Get("x", {.as = GetAs::kPaddedTensor, .padding = {PaddingSide::kLeft, pad}}),
                as({pad, 2, pad, 2, pad, 2, pad, 2, pad, 2, pad, 2, 4, 8}).view({7, 2}));
    EXPECT_SAME(Make(Dict({{"x", as({2, 4})}}, {2}))->Index(RowIndex::Rows({1, 1, 0})),
                Dict({{"x", as({4, 4, 2})}}, {3}));
  }
}

TEST_P(Operations, MembersOfDifferentBatchSizesGiveOneSharedValueEach) {
  const auto td = Make(Stack({Dict({{"uid", NonTensor::Shared("b")}}, {2}),
                              Dict({{"uid", NonTensor::Shared("a")}}, {3})}));
  EXPECT_SAME(td->Get("uid", {}), Strings({"b", "a"}));
  EXPECT_SAME(td->GroupBy("uid").value().values, Strings({"a", "b"}));
}

TEST_P(Operations, PadMakesEveryRaggedLeafDenseAndGivesItsLengths) {
  const auto td = Make(Dict({{"j", Jagged({{1, 2, 3}, {}})},
                             {"s", Strings({"a", "b"})},
                             {"d", Longs({5, 6})},
                             {"k", Ragged()}},
                            {2}));
  const Padded padded = td->Pad({.value = -1}).value();
  EXPECT_SAME(padded.values, Dict({{"j", Longs({1, 2, 3, -1, -1, -1}).view({2, 3})},
                                   {"s", Strings({"a", "b"})},
                                   {"d", Longs({5, 6})},
                                   {{"k", "x"}, Longs({1, -1, 2, 3}).view({2, 2})},
                                   {{"k", "u"}, Longs({7, 8})}},
                                  {2}));
  EXPECT_SAME(padded.lengths, Dict({{"j", Longs({3, 0})}, {{"k", "x"}, Longs({1, 2})}}));
}

TEST_P(Operations, APredicateSeesEachRemainingTensorOnceWithItsMetadata) {
  const auto td = Make(Dict({{"a", Longs({1, 2})},
                             {{"n", "b"}, Counting({2, 3}, at::kHalf)},
                             {"j", Jagged({{1}, {}})},
                             {"s", Strings({"a", "b"})}},
                            {2}));
  std::vector<std::string> seen;
  const auto record = [&](const EntryInfo& leaf) {
    seen.push_back(absl::StrCat(leaf.key.Join("/"), " ", c10::toString(leaf.dtype), " ",
                                absl::StrJoin(leaf.shape, ",")));
    EXPECT_EQ(leaf.device, c10::Device(GetParam().device));
    return leaf.kind == Kind::kJaggedTensor;
  };
  const auto parts = td->SplitKeysInPlace({KeySet::Keys({"a"}), KeySet::Where(record)}, {}).value();
  EXPECT_THAT(seen, ElementsAre("n/b Half 2,3", "j Long 2,-1"));
  EXPECT_SAME(parts[1], Dict({{"j", Jagged({{1}, {}})}}, {2}));
}

TEST_P(Operations, NamingAChildAndThenItsParentLosesNothing) {
  const TensorDict source = Dict({{{"n", "a"}, Scalar(1)}, {{"n", "b"}, Scalar(2)}});
  EXPECT_SAME(Make(source)->SplitKeys({KeySet::Keys({{"n", "b"}, "n"})}, {}).value()[0], source);
  const SplitKeysOptions with_default{.strict = false, .default_value = Scalar(0)};
  EXPECT_SAME(Make(source)->SplitKeys({KeySet::Keys({"n", {"n", "b"}})}, with_default).value()[0],
              source);
}

TEST_P(Operations, RaggedEntriesAreSplitMemberByMember) {
  const TensorDict x = Ragged().Select({"x"}).value();
  const TensorDict u = Ragged().Select({"u"}).value();
  const auto parts = Make(Ragged())->SplitKeys({KeySet::Keys({"x"})}, {}).value();
  EXPECT_SAME(parts[0], x);
  EXPECT_SAME(parts[1], u);

  const auto nested = Make(Dict({{"k", Ragged()}}, {2}));
  const auto nested_parts = nested->SplitKeys({KeySet::Keys({{"k", "x"}})}, {}).value();
  EXPECT_SAME(nested_parts[0], Dict({{"k", x}}, {2}));
  EXPECT_SAME(nested_parts[1], Dict({{"k", u}}, {2}));
  EXPECT_ERROR(nested->SplitKeys({KeySet::Rename({{NestedKey{"k", "x"}, "x"}})}, {}), kIncompatible,
               "members differ");
}

TEST_P(Operations, RaggedEntriesAreFlattenedMemberByMember) {
  EXPECT_SAME(Make(Dict({{"a", Longs({5, 6})}, {"k", Ragged()}}, {2}))->FlattenKeys("."),
              Stack({Dict({{"a", Scalar(5)}, {"k.x", Longs({1})}, {"k.u", Scalar(7)}}),
                     Dict({{"a", Scalar(6)}, {"k.x", Longs({2, 3})}, {"k.u", Scalar(8)}})}));
}

TEST_P(Operations, AFailingInPlaceUnflattenChangesNothing) {
  const TensorDict source = Dict({{"x.y", Scalar(1)}, {"a", Scalar(2)}, {"a.b", Scalar(3)}});
  const auto td = Make(source);
  EXPECT_ERROR(td->UnflattenKeysInPlace("."), kKeyConflict, R"("a.b")");
  EXPECT_SAME(td->Content(), source);
}

TEST_P(Operations, UnflatteningRefusesKeysThatNestTooDeep) {
  EXPECT_ERROR(Make(Dict({{std::string(100, '.'), Scalar(1)}}))->UnflattenKeys("."), kLimitExceeded,
               "limit of 64 (--max-key-depth)");
  const std::string deepest(63, '.');
  EXPECT_OK(Make(Dict({{deepest, Scalar(1)}}))->UnflattenKeys("."));
}

TEST_P(Operations, ScopedUnflattenWritesBackWhatWasSetAndDeleted) {
  const auto td = Make(Dict({{"a/b", Scalar(1)},
                             {"a/c", Scalar(2)},
                             {{"n", "x"}, Scalar(3)},
                             {"n/y", Scalar(4)},
                             {"e", Dict({})}}));
  ASSERT_OK(td->WithUnflattenedKeys(
      [](Subject& nested) -> absl::Status {
        TD_RETURN_IF_ERROR(nested.Set({"a", "b"}, Scalar(10)));
        TD_RETURN_IF_ERROR(nested.Delete({"a", "c"}));
        TD_RETURN_IF_ERROR(nested.Set({"n", "z"}, Scalar(11)));
        return nested.Set({"p", "q"}, Scalar(12));
      },
      "/"));
  EXPECT_SAME(td->Content(), Dict({{"a/b", Scalar(10)},
                                   {{"n", "x"}, Scalar(3)},
                                   {{"n", "z"}, Scalar(11)},
                                   {"n/y", Scalar(4)},
                                   {"e", Dict({})},
                                   {"p/q", Scalar(12)}}));
}

TEST_P(Operations, ScopedFlattenKeepsKeysThatHoldTheSeparator) {
  const auto td =
      Make(Dict({{{"a", "b"}, Scalar(1)}, {{"a", "c"}, Scalar(2)}, {"x.y", Scalar(3)}}));
  ASSERT_OK(td->WithFlattenedKeys(
      [](Subject& flat) -> absl::Status {
        TD_RETURN_IF_ERROR(flat.Delete("a.b"));
        TD_RETURN_IF_ERROR(flat.Set("x.y", Scalar(10)));
        return flat.Set("a.d", Scalar(11));
      },
      "."));
  EXPECT_SAME(td->Content(),
              Dict({{{"a", "c"}, Scalar(2)}, {{"a", "d"}, Scalar(11)}, {"x.y", Scalar(10)}}));
}

TEST_P(Operations, TheWriteBackNeverOverwritesALeafWithANewKey) {
  const TensorDict source = Dict({{{"obs", "pixels"}, Scalar(1)}});
  const auto td = Make(source);
  for (const char* name : {"obs", "obs.pixels.mask"}) {
    EXPECT_ERROR(
        td->WithFlattenedKeys([&](Subject& flat) { return flat.Set(name, Scalar(2)); }, "."),
        kKeyConflict, "obs");
  }
  EXPECT_SAME(td->Content(), source);
}

TEST_P(Operations, TheWriteBackLeavesUntouchedMembersTheirDtypes) {
  const TensorDict mixed = Stack({Dict({{"x", Longs({1})}}), Dict({{"x", Floats({0.5})}})});
  const auto td = Make(Dict({{"n", mixed}}, {2}));
  ASSERT_OK(td->WithFlattenedKeys([](Subject& flat) { return flat.Set("z", Longs({1, 2})); }, "."));
  EXPECT_SAME(td->Content(), Dict({{"n", mixed}, {"z", Longs({1, 2})}}, {2}));
}

TEST_P(Operations, PaddingHandlesDenseMembersBesideJaggedOnesAndRefusesTwoToThe63) {
  const auto td =
      Make(Stack({Dict({{"t", Jagged({{1}, {2, 3}})}}), Dict({{"t", Counting({2, 3})}})}));
  EXPECT_SAME(td->Pad({}).value().lengths, Dict({{"t", Longs({1, 2, 3, 3}).view({2, 2})}}));
  EXPECT_ERROR(td->Pad({.value = 0x1p63}), kIncompatible, "does not fit int64");
}

TEST_P(Operations, ScopedFormsWorkOnLazyStacks) {
  const auto td = Make(Stack({Dict({{"a.x", Longs({1})}}), Dict({{"a.x", Longs({2, 3})}})}));
  ASSERT_OK(td->WithUnflattenedKeys(
      [](Subject& nested) { return nested.Set({"a", "y"}, Longs({4, 5})); }, "."));
  EXPECT_SAME(td->Content(), Stack({Dict({{"a.x", Longs({1})}, {"a.y", Scalar(4)}}),
                                    Dict({{"a.x", Longs({2, 3})}, {"a.y", Scalar(5)}})}));
}

TEST_P(Operations, TheWriteBackFailsRatherThanOverwritesAnotherWrite) {
  const auto td = Make(Dict({{"a.b", Scalar(1)}}));
  const auto edit = [&](Subject& nested) -> absl::Status {
    TD_RETURN_IF_ERROR(td->Set("other", Scalar(2)));
    return nested.Set({"a", "b"}, Scalar(3));
  };
  EXPECT_ERROR(td->WithUnflattenedKeys(edit, "."), kVersionConflict, "");
  EXPECT_SAME(td->Content(), Dict({{"a.b", Scalar(1)}, {"other", Scalar(2)}}));
}

TEST_P(Operations, AScopeThatFailsOrOnlyReadsWritesNothing) {
  const TensorDict source = Dict({{"a.b", Scalar(1)}});
  const auto td = Make(source);
  const auto set = [](Subject& nested) { return nested.Set("c", Scalar(2)); };
  EXPECT_ERROR(td->WithUnflattenedKeys(
                   [&](Subject& nested) {
                     return set(nested).ok() ? nested.Delete("missing") : absl::OkStatus();
                   },
                   "."),
               kKeyNotFound, "missing");
  ASSERT_OK(td->Lock());
  EXPECT_OK(
      td->WithUnflattenedKeys([](Subject& nested) { return nested.Get("a", {}).status(); }, "."));
  EXPECT_ERROR(td->WithUnflattenedKeys(set, "."), kLocked, "locked");
  EXPECT_SAME(td->Content(), source);
}

}  // namespace
}  // namespace tdserve
