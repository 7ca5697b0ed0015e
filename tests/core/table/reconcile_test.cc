// Rows whose form differs from the stored one by chance.

#include <cmath>

#include "core/table/table.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

using List = NonTensorValue::List;

class Reconciling : public DeviceTest {
 protected:
  absl::Status Append(const Value& rows, std::optional<ListItems> inferred = ListItems()) {
    AppendHints hints;
    if (inferred) hints.inferred.Add("x", *inferred);
    return table_.Append(OnDevice(Dict({{"x", rows}}, {ShapeOf(rows)[0]})), std::nullopt, hints);
  }
  Value Stored() const { return table_.Join(Demand::Everything())->Get("x").value(); }
  Table& table() { return table_; }

 private:
  Table table_;
};
ON_EACH_DEVICE(Reconciling);

TEST_P(Reconciling, AColumnThatBecomesJaggedIsSavedAgainAndItsCopiesStayDense) {
  ASSERT_OK(Append(Counting({2, 2})));
  const Table before = table();
  EXPECT_ERROR(Append(Counting({1, 3}), std::nullopt), kIncompatible, R"(key "x")");
  ASSERT_OK(Append(Counting({1, 3})));
  ASSERT_OK(Append(Counting({1, 1}), std::nullopt));
  EXPECT_SAME(Stored(), Jagged({{0, 1}, {2, 3}, {0, 1, 2}, {0}}));
  EXPECT_SAME(before.Join(Demand::Everything())->Get("x"), Counting({2, 2}));
  EXPECT_NE(table().ListSections()[0].stamp, before.ListSections()[0].stamp);
}

TEST_P(Reconciling, RowsThatDifferInTwoDimensionsOrInRankAreRefused) {
  ASSERT_OK(Append(Counting({1, 2, 2})));
  EXPECT_ERROR(Append(Counting({1, 3, 3})), kIncompatible, "shape [2, 2]");
  EXPECT_ERROR(Append(Counting({1, 2})), kIncompatible, "shape [2, 2]");
  EXPECT_SAME(Stored(), Counting({1, 2, 2}));
}

TEST_P(Reconciling, NumbersAreCastOnlyIfNoneChanges) {
  const auto fits = [&](const at::Tensor& numbers, c10::ScalarType dtype) {
    table() = Table();
    EXPECT_OK(Append(Counting({1}, dtype)));
    return Append(numbers).ok();
  };
  EXPECT_TRUE(fits(Longs({0, 1}), at::kBool));
  EXPECT_TRUE(fits(Longs({255}), at::kByte));
  EXPECT_TRUE(fits(Longs({-3}), at::kComplexFloat));
  EXPECT_TRUE(fits(Floats({NAN, INFINITY, 0.5}), at::kHalf));
  EXPECT_FALSE(fits(Longs({2}), at::kBool));
  EXPECT_FALSE(fits(Longs({256}), at::kByte));
  EXPECT_FALSE(fits(Longs({-1}), at::kUInt64));
  EXPECT_FALSE(fits(Longs({(int64_t{1} << 53) + 1}), at::kDouble));
  EXPECT_FALSE(fits(Floats({0.1}), at::kHalf));
  EXPECT_FALSE(fits(Floats({NAN}), at::kLong));
}

TEST_P(Reconciling, EmptyListsTakeTheFormOfTheRowsBeforeOrAfterThem) {
  ASSERT_OK(Append(Floats({})));
  ASSERT_OK(Append(Counting({2, 0}, at::kFloat)));
  ASSERT_OK(Append(Counting({1, 2})));
  ASSERT_OK(Append(Counting({1, 0}, at::kFloat)));
  ASSERT_OK(Append(Floats({})));
  EXPECT_SAME(Stored(), Jagged({{}, {}, {0, 1}, {}}));
}

TEST_P(Reconciling, ListsOfValuesMayHaveAnyLength) {
  ASSERT_OK(Append(NonTensor::Stack({"a", "b"}, {1, 2}).value(), std::nullopt));
  ASSERT_OK(Append(NonTensor::Stack({"c"}, {1, 1}).value(), std::nullopt));
  ASSERT_OK(Append(Jagged({{1}, {}})));
  EXPECT_SAME(Stored(), NonTensor::Stack({List{"a", "b"}, List{"c"}, List{1}, List{}}));
}

TEST_P(Reconciling, AListOfTensorsJoinsOptionalOnesAsTensors) {
  ASSERT_OK(Append(NonTensor::Stack({NonTensorValue()})));
  ASSERT_OK(Append(Counting({1, 2}, at::kByte), ListItems{NonTensorValue::Tag::kTensor, 1}));
  const NonTensorValue::Map fields = {
      {"dtype", "uint8"}, {"shape", List{2}}, {"data", NonTensorValue::Bytes{{0, 1}}}};
  EXPECT_EQ(Stored().get<NonTensor>()[1], NonTensorValue(NonTensorValue::Tag::kTensor, fields));
}

TEST_P(Reconciling, ValuesNeverBecomeTooDeepToBeSaved) {
  NonTensorValue deep = 1;
  for (int level = 0; level < 30; ++level) deep = List{deep};
  ASSERT_OK(Append(NonTensor::Stack({deep}, {1, 1}).value()));
  EXPECT_ERROR(Append(Strings({"a"})), kLimitExceeded, "nests more than 30 deep");
}

}  // namespace
}  // namespace tdserve
