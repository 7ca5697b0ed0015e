// Storing, changing, selecting and indexing entries, locally and through a server.

#include <limits>

#include <ATen/ops/complex.h>

#include "tests/support/subject.h"

namespace tdserve {
namespace {

class EntriesTest : public ContractTest {};
IN_EACH_SETTING(EntriesTest);

TEST_P(EntriesTest, ViewsAndLazyTensorsKeepTheirValues) {
  const at::Tensor grid = Counting({2, 3});
  const at::Tensor conjugate = at::complex(Floats({1, 2}), Floats({3, 4})).conj();
  const TensorDict odd = Dict({{"transposed", grid.t().narrow(0, 0, 2)},
                               {"sliced", Counting({6}).slice(0, 1, 5, 2)},
                               {"expanded", Scalar(7).expand({2, 2})},
                               {"conjugate", conjugate},
                               {"negated", Floats({1, 2})._neg_view()},
                               {"gradient", Floats({1, 2}).requires_grad_().mul(2)}},
                              {2});
  const TensorDict plain = Dict({{"transposed", Longs({0, 3, 1, 4}).view({2, 2})},
                                 {"sliced", Longs({1, 3})},
                                 {"expanded", Longs({7, 7, 7, 7}).view({2, 2})},
                                 {"conjugate", at::complex(Floats({1, 2}), Floats({-3, -4}))},
                                 {"negated", Floats({-1, -2})},
                                 {"gradient", Floats({2, 4})}},
                                {2});
  EXPECT_SAME(Make(odd)->Content(), plain);
  EXPECT_SAME(Make(odd)->Index(RowIndex::Rows({0, 1})), plain);
  EXPECT_SAME(Make(Stack({odd, odd}))->Pad({}).value().values,
              Stack({plain, plain}).Pad().value().values);
}

TEST_P(EntriesTest, EmptyAndScalarEntriesKeepKeyShapeAndDtype) {
  const TensorDict td = Dict({{"empty", at::empty({0, 1}, at::kBFloat16)},
                              {"scalar", Scalar(3).to(at::kShort)},
                              {"subtree", Dict({}, {4})}});
  EXPECT_EQ(
      Dump(Make(td)->Content()),
      R"(dict[]{"empty": bfloat16[0, 1](); "scalar": int16[](0300); "subtree": dict[4]{}; })");
}

TEST_P(EntriesTest, FlatKeysWithDotsAndSlashesStayFlat) {
  const auto td = Make(Dict({{"a.b", Scalar(1)},
                             {"a/b", Scalar(2)},
                             {"../c", Scalar(3)},
                             {std::string("\0", 1), Scalar(4)}}));
  EXPECT_THAT(td->Content().Keys({.include_nested = true}).List(),
              testing::ElementsAre("a.b", "a/b", "../c", std::string("\0", 1)));
}

TEST_P(EntriesTest, RaggedRowsAreIndexedWithTheirStrings) {
  const auto td = Make(Dict(
      {{"x", Jagged({{2, 2}, {3, 3, 3}, {4, 4, 4, 4}})}, {"s", Strings({"a", "b", "c"})}}, {3}));
  const TensorDict last_two =
      Dict({{"x", Jagged({{3, 3, 3}, {4, 4, 4, 4}})}, {"s", Strings({"b", "c"})}}, {2});
  EXPECT_SAME(td->Index(RowIndex::Rows({1, 2})), last_two);
  EXPECT_SAME(td->Index(Slice{.start = 1}), last_two);
  EXPECT_SAME(td->Index(RowIndex::Mask({false, true, true})), last_two);
  EXPECT_SAME(td->Index(Slice{.step = 2}),
              Dict({{"x", Jagged({{2, 2}, {4, 4, 4, 4}})}, {"s", Strings({"a", "c"})}}, {2}));
  EXPECT_SAME(td->Index(-1), Dict({{"x", Longs({4, 4, 4, 4})}, {"s", NonTensor::Shared("c")}}));
  EXPECT_SAME(td->Index(RowIndex::Rows({})), Dict({{"x", Jagged({})}, {"s", Strings({})}}, {0}));
}

TEST_P(EntriesTest, RaggedRowsOfEqualLengthStayRagged) {
  const auto td = Make(Dict({{"x", Jagged({{1, 2}, {3, 4}})}}, {2}));
  EXPECT_EQ(Dump(td->Get("x", {})), "jagged[int64[2](1 2), int64[2](3 4)]");
  EXPECT_SAME(td->Index(RowIndex::Rows({1, 1})), Dict({{"x", Jagged({{3, 4}, {3, 4}})}}, {2}));
}

TEST_P(EntriesTest, ALaterRaggedDimensionIsKept) {
  const auto td =
      Make(Dict({{"x", JaggedTensor::Create(Counting({2, 3}), Longs({0, 1, 3}), 2).value()}}, {2}));
  const JaggedTensor swapped = td->Index(RowIndex::Rows({1, 0})).value().GetJagged("x").value();
  EXPECT_EQ(swapped.shape(), (Shape{2, 2, kRagged}));
  EXPECT_SAME(swapped.values(), Longs({1, 2, 0, 4, 5, 3}).view({2, 3}));
  EXPECT_SAME(td->Get("x", {.as = GetAs::kPaddedTensor, .padding = {.value = 9}}),
              Longs({0, 9, 3, 9, 1, 2, 4, 5}).view({2, 2, 2}));
}

TEST_P(EntriesTest, ExtremeIndicesAreClampedOrRefused) {
  constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
  const auto td = Make(Dict({{"x", Longs({1, 2, 3})}}, {3}));
  EXPECT_SAME(td->Index(Slice{-kMax - 1, kMax, kMax}), Dict({{"x", Longs({1})}}, {1}));
  EXPECT_ERROR(td->Index(-kMax - 1), kIndexOutOfRange, "out of range for 3 rows");
  EXPECT_ERROR(td->Index(RowIndex::Rows({0, 3})), kIndexOutOfRange,
               "row 3 is out of range for 3 rows");
  EXPECT_ERROR(td->Index(Slice{.step = 0}), kInvalidValue, "step");
}

TEST_P(EntriesTest, PickingNoMembersKeepsTheKeys) {
  const auto stack =
      Make(Stack({Dict({{{"n", "x"}, Counting({2})}, {"s", NonTensor::Shared("a")}})}));
  EXPECT_SAME(stack->Index(RowIndex::Mask({false})),
              Dict({{{"n", "x"}, Counting({0, 2})}, {"s", Strings({})}}, {0}));
}

TEST_P(EntriesTest, SelectFollowsItsArgumentsAndExcludeTheSource) {
  const auto td = Make(Dict({{"a", Scalar(1)}, {{"n", "x"}, Scalar(2)}, {{"n", "y"}, Scalar(3)}}));
  EXPECT_SAME(td->Select({{"n", "y"}, "a"}, {}), Dict({{{"n", "y"}, Scalar(3)}, {"a", Scalar(1)}}));
  EXPECT_SAME(td->Select({{"n", "y"}, "n"}, {}),
              Dict({{{"n", "x"}, Scalar(2)}, {{"n", "y"}, Scalar(3)}}));
  EXPECT_SAME(td->Select({"q", {"a", "b"}, {"n", "q"}}, {.strict = false}),
              Dict({{"n", Dict({})}}));
  EXPECT_ERROR(td->Select({{"n", "q"}}, {}), kKeyNotFound, R"(("n", "q"))");
  EXPECT_ERROR(td->Select({{"a", "b"}}, {}), kKeyNotFound, R"(("a", "b"))");
  EXPECT_SAME(td->Exclude({{"n", "x"}, "q", {"a", "b"}}),
              Dict({{"a", Scalar(1)}, {{"n", "y"}, Scalar(3)}}));
}

TEST_P(EntriesTest, UpdateMergesWholeOrNotAtAll) {
  const auto td = Make(Dict({{{"n", "x"}, Longs({1, 2})}}, {2}));
  ASSERT_OK(td->Update(Dict({{{"n", "y"}, Longs({3, 4})}})));
  const TensorDict merged = Dict({{{"n", "x"}, Longs({1, 2})}, {{"n", "y"}, Longs({3, 4})}}, {2});
  EXPECT_SAME(td->Content(), merged);
  EXPECT_ERROR(td->Update(Dict({{"fits", Longs({5, 6})}, {"long", Longs({7, 8, 9})}})),
               kIncompatible, R"("long")");
  EXPECT_SAME(td->Content(), merged);
}

TEST_P(EntriesTest, ALazyStackGivesEachMemberItsPartOfAValue) {
  const auto td = Make(Stack({Dict({}, {1}), Dict({}, {2})}));
  ASSERT_OK(td->Set("x", Jagged({{1}, {2, 3}})));
  ASSERT_OK(td->Set("s", NonTensor::Shared("all")));
  EXPECT_ERROR(td->Set("y", Counting({2, 2})), kIncompatible, "[1]");
  EXPECT_SAME(td->Content(),
              Stack({Dict({{"x", Longs({1})}, {"s", NonTensor::Shared("all")}}, {1}),
                     Dict({{"x", Longs({2, 3})}, {"s", NonTensor::Shared("all")}}, {2})}));
}

TEST_P(EntriesTest, BadWritesNameTheCauseAndChangeNothing) {
  const TensorDict source = Dict({{"s", NonTensor::Shared("text")}}, {2});
  const auto td = Make(source);
  EXPECT_ERROR(td->Set({"s", "x"}, Longs({1, 2})), kKeyConflict, R"("s" is a non-tensor value)");
  EXPECT_ERROR(td->Set({"new", "x"}, Longs({1})), kIncompatible,
               "batch size [2], got a tensor of shape [1]");
  EXPECT_ERROR(td->Set("x", Value()), kWrongType, "none");
  EXPECT_ERROR(td->Set("x", at::Tensor()), kWrongType, "undefined");
  EXPECT_ERROR(td->Set("x", Floats({1, 0}).to_sparse()), kWrongType, "sparse");
  EXPECT_ERROR(td->Set("\xff", Longs({1, 2})), kInvalidValue, R"("\xff" is not UTF-8)");
  EXPECT_ERROR(td->Set(std::string(5000, 'k'), Longs({1, 2})), kLimitExceeded, "4096");
  EXPECT_ERROR(td->Set({}, Longs({1, 2})), kKeyNotFound, "at least one name");
  EXPECT_ERROR(td->Delete("x"), kKeyNotFound, R"("x")");
  EXPECT_SAME(td->Content(), source);
}

TEST_P(EntriesTest, ALockBlocksEveryChange) {
  const auto td = Make(Dict({{"a", Scalar(1)}}));
  ASSERT_OK(td->Lock());
  EXPECT_ERROR(td->Update(Dict({})), kLocked, "locked");
  EXPECT_ERROR(td->Delete("a"), kLocked, "locked");
  EXPECT_FALSE(td->Select({"a"}, {}).value().is_locked());
}

}  // namespace
}  // namespace tdserve
