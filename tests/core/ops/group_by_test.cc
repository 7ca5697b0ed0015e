#include <cmath>
#include <limits>

#include "tests/support/subject.h"

namespace tdserve {
namespace {

using testing::ElementsAre;
using Rows = std::vector<int64_t>;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

class GroupBy : public ContractTest {
 protected:
  // The source rows of each group.
  std::vector<Rows> RowsByGroup(const Value& key, int64_t rows) {
    grouped_ =
        Make(Dict({{"key", key}, {"row", Counting({rows})}}, {rows}))->GroupBy("key").value();
    std::vector<Rows> groups;
    Rows all;
    for (const TensorDict& group : grouped_.groups) {
      const at::Tensor column = group.GetTensor("row").value().cpu();
      groups.emplace_back(column.const_data_ptr<int64_t>(),
                          column.const_data_ptr<int64_t>() + column.numel());
      all.insert(all.end(), groups.back().begin(), groups.back().end());
    }
    EXPECT_SAME(grouped_.indices, Longs(all));
    return groups;
  }
  const Value& values() const { return grouped_.values; }

 private:
  FetchedGroups grouped_;
};
IN_EACH_SETTING(GroupBy);

TEST_P(GroupBy, EachNanIsAGroupOfItsOwnAtTheEnd) {
  const std::vector<double> keys = {0, kNan, 2, -kNan, 2, 1, 0};
  const auto expected = ElementsAre(Rows{0, 6}, Rows{5}, Rows{2, 4}, Rows{1}, Rows{3});
  for (const auto dtype : {at::kHalf, at::kBFloat16, at::kFloat8_e4m3fn, at::kDouble, at::kFloat}) {
    EXPECT_THAT(RowsByGroup(Floats(keys).to(dtype), 7), expected) << dtype;
  }
  EXPECT_SAME(values(), Floats({0, 1, 2, kNan, -kNan}));
  EXPECT_THAT(RowsByGroup(NonTensor::Stack({keys.begin(), keys.end()}), 7), expected);
}

TEST_P(GroupBy, WideRowsWithANanComeLastAndDoNotSplitTheOthers) {
  EXPECT_THAT(RowsByGroup(Floats({1, 2, 0, kNan, 1, 2, 0, kNan, kInf, kInf}).view({5, 2}), 5),
              ElementsAre(Rows{0, 2}, Rows{4}, Rows{1}, Rows{3}));
}

TEST_P(GroupBy, NegativeFloatsAndBothZerosAreOrdered) {
  EXPECT_THAT(RowsByGroup(Floats({0.0, -1, -0.0, -kInf, -2.5, 1e-40}), 6),
              ElementsAre(Rows{3}, Rows{4}, Rows{1}, Rows{0, 2}, Rows{5}));
}

TEST_P(GroupBy, KeysMayBeAnyWidth) {
  const at::Tensor prompts = at::zeros({3, 500}, at::kUInt16);
  prompts[0][499].fill_(60'000);
  prompts[2][499].fill_(1);
  EXPECT_THAT(RowsByGroup(prompts, 3), ElementsAre(Rows{1}, Rows{2}, Rows{0}));
}

TEST_P(GroupBy, NonTensorNumbersCompareExactlyAcrossTypes) {
  constexpr int64_t kBig = int64_t{1} << 53;
  EXPECT_THAT(
      RowsByGroup(NonTensor::Stack({kBig + 1, static_cast<double>(kBig), 1, true, 1.0, kBig}), 6),
      ElementsAre(Rows{2, 3, 4}, Rows{1, 5}, Rows{0}));
}

TEST_P(GroupBy, ListsAndBytesSortAsInPython) {
  using List = NonTensorValue::List;
  using Bytes = NonTensorValue::Bytes;
  EXPECT_THAT(
      RowsByGroup(NonTensor::Stack({List{"b", 1}, List{"a", {}}, List{"b"}, List{"a", {}}}), 4),
      ElementsAre(Rows{1, 3}, Rows{2}, Rows{0}));
  EXPECT_THAT(RowsByGroup(NonTensor::Stack({Bytes{"\xff"}, Bytes{"a"}}), 2),
              ElementsAre(Rows{1}, Rows{0}));
  EXPECT_ERROR(Make(Dict({{"k", NonTensor::Stack({Bytes{"a"}, "a"})}}, {2}))->GroupBy("k"),
               kWrongType, R"(cannot sort "a" and b"a")");
}

TEST_P(GroupBy, JaggedEntriesFollowTheirRowsButCannotBeTheKey) {
  const auto td =
      Make(Dict({{"uid", Strings({"b", "a", "b"})}, {"x", Jagged({{1}, {2, 3}, {}})}}, {3}));
  const FetchedGroups grouped = td->GroupBy("uid").value();
  ASSERT_EQ(grouped.groups.size(), 2);
  EXPECT_SAME(grouped.groups[0], Dict({{"uid", Strings({"a"})}, {"x", Jagged({{2, 3}})}}, {1}));
  EXPECT_SAME(grouped.groups[1],
              Dict({{"uid", Strings({"b", "b"})}, {"x", Jagged({{1}, {}})}}, {2}));
  EXPECT_ERROR(td->GroupBy("x"), kIncompatible, "jagged");
}

// On the host, keys of a narrow range are counted and others sorted.
TEST(Grouping, CountingAndSortingAgree) {
  const at::Tensor narrow = Counting({1000}).mul(7919).remainder(37).sub(18);
  const auto grouped = [](const at::Tensor& key) {
    return Dict({{"key", key}}, {1000}).GroupBy("key").value();
  };
  for (const at::Tensor& same_order :
       {narrow.mul(INT64_MAX / 18), narrow.add(INT64_MAX - 18), narrow.to(at::kFloat)}) {
    EXPECT_SAME(grouped(narrow).indices, grouped(same_order).indices);
    EXPECT_EQ(grouped(narrow).groups.offsets(), grouped(same_order).groups.offsets());
  }
}

}  // namespace
}  // namespace tdserve
