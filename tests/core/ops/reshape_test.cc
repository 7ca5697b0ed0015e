// Indexing and reshaping the batch. The Python tests compare these with the library; here are the
// cases that it fails on, and those of devices and limits.

#include "core/base/limits.h"
#include "core/table/table.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

TensorDict Episode(const std::vector<int64_t>& steps) {
  return Dict({{"t", Longs(steps)}}, {std::ssize(steps)});
}

class Reshaping : public DeviceTest {
 protected:
  static TensorDict Grid() {
    const NonTensor words = NonTensor::Stack({"a", "b", "c", "d", "e", "f"}, {2, 3}).value();
    return OnDevice(Dict({{"x", Counting({2, 3})}, {"word", words}}, {2, 3}));
  }
};
ON_EACH_DEVICE(Reshaping);

TEST_P(Reshaping, NarrowingCutsOnlyTheNamedTensorsAndSharesTheirStorage) {
  const at::Tensor w = Counting({2, 4, 5});
  const TensorDict td = OnDevice(Dict({{{"layer", "w"}, w}, {"other", w}}, {2}));
  const NestedKey key = {"layer", "w"};
  const auto cut = td.Narrow({{key, 1, 1, 3}, {key, -1, -2, 2}, {key, 1, 1, 1}});
  EXPECT_SAME(cut, Dict({{key, w.narrow(1, 2, 1).narrow(2, 3, 2)}, {"other", w}}, {2}));
  EXPECT_TRUE(cut->GetTensor(key)->is_alias_of(*td.GetTensor(key)));
  EXPECT_EQ(td.GetTensor(key)->sizes(), w.sizes());
  EXPECT_EQ(td.Narrow({{key, 1, 4, 0}})->GetTensor(key)->sizes(), Shape({2, 0, 5}));
}

TEST_P(Reshaping, NarrowingRefusesWhatIsNoBoxOfADenseTensor) {
  const TensorDict td = OnDevice(Dict({{{"layer", "w"}, Counting({2, 4})}}, {2}));
  const NestedKey key = {"layer", "w"};
  EXPECT_ERROR(td.Narrow({{"absent", 1, 0, 1}}), kKeyNotFound, "absent");
  EXPECT_ERROR(td.Narrow({{"layer", 1, 0, 1}}), kWrongType, "only a dense tensor");
  EXPECT_ERROR(Grid().Narrow({{"word", 1, 0, 1}}), kWrongType, "word");
  EXPECT_ERROR(td.Narrow({{key, 0, 0, 1}}), kInvalidValue, "belongs to the batch");
  EXPECT_ERROR(td.Narrow({{key, 2, 0, 1}}), kIndexOutOfRange, "dimension 2 is out of range");
  for (const auto& [start, length] : std::vector<std::pair<int64_t, int64_t>>{
           {3, 2}, {5, 0}, {-5, 1}, {0, -1}, {1, INT64_MAX}, {INT64_MIN, 1}})
    EXPECT_ERROR(td.Narrow({{key, 1, start, length}}), kIndexOutOfRange, "of size 4 has no");
}

TEST_P(Reshaping, PicksAlongAnyDimension) {
  EXPECT_SAME(Grid().IndexAlong(-1, 2),
              Dict({{"x", Longs({2, 5})}, {"word", Strings({"c", "f"})}}, {2}));
  EXPECT_SAME(Grid().IndexAlong(1, RowIndex::Rows({2, 0}))->Flatten(),
              Dict({{"x", Longs({2, 0, 5, 3})}, {"word", Strings({"c", "a", "f", "d"})}}, {4}));
  EXPECT_SAME(Grid().IndexPoints({0, 1}, {{1, 0}, {-1, 1}}),
              Dict({{"x", Longs({5, 1})}, {"word", Strings({"f", "b"})}}, {2}));
  EXPECT_ERROR(Grid().IndexAlong(2, 0), kIndexOutOfRange, "dimension 2 is out of range");
  EXPECT_ERROR(Grid().IndexAlong(1, 3), kIndexOutOfRange, "dimension 1 of size 3");
  EXPECT_ERROR(Grid().IndexPoints({1, 0}, {{0}, {0}}), kInvalidValue, "must rise");
  EXPECT_ERROR(Grid().IndexPoints({0, 1}, {{0}, {}}), kInvalidValue, "equally long");
}

TEST_P(Reshaping, SharesStorageUnlessStridesForbidIt) {
  const TensorDict grid = Grid();
  const at::Tensor x = grid.GetTensor("x").value();
  EXPECT_TRUE(grid.Reshape({3, -1})->Unsqueeze(1)->Squeeze()->GetTensor("x")->is_alias_of(x));
  EXPECT_SAME(grid.IndexAlong(1, Slice{0, 2})->Reshape({4})->GetTensor("x"), Longs({0, 1, 3, 4}));
  EXPECT_ERROR(grid.Reshape({4, -1}), kIncompatible, "[4, -1] do not fit 6 elements");
  EXPECT_ERROR(grid.Reshape({-1, -1}), kIncompatible, "do not fit");
}

TEST_P(Reshaping, EpisodesOfDifferentLengthsAreFlattenedAndIndexedStepByStep) {
  const TensorDict episodes = OnDevice(Stack({Episode({1, 2, 3}), Episode({}), Episode({4})}));
  EXPECT_SAME(episodes.Flatten()->GetTensor("t"), Longs({1, 2, 3, 4}));
  EXPECT_SAME(episodes.IndexPoints({0, 1}, {{2, 0}, {-1, -1}})->GetTensor("t"), Longs({4, 3}));
  EXPECT_ERROR(episodes.IndexAlong(1, 0), kIndexOutOfRange, "member 1: row 0 is out of range");
}

TEST_P(Reshaping, JaggedRowsAreRegroupedAsALazyStack) {
  const TensorDict rows = OnDevice(Dict({{"j", Jagged({{1}, {2, 3}, {}, {4}})}}, {4}));
  const TensorDict grid = rows.Unflatten(0, {2, 2}).value();
  EXPECT_EQ(grid.batch_size(), Shape({2, 2}));
  EXPECT_SAME(grid.Index(1)->GetJagged("j"), Jagged({{}, {4}}));
  EXPECT_SAME(grid.Flatten()->GetJagged("j"), rows.GetJagged("j"));
  EXPECT_EQ(grid.Unsqueeze(0)->Pad()->values.GetTensor("j")->sizes(), Shape({1, 2, 2, 2}));
  EXPECT_SAME(rows.Unsqueeze(1)->Squeeze(), rows);
  EXPECT_SAME(rows.Unsqueeze(0)->Squeeze(0), rows);
}

TEST_P(Reshaping, WhatHasNoElementsKeepsItsKeys) {
  const TensorDict empty = OnDevice(Stack({Episode({}), Episode({})}));
  EXPECT_SAME(empty.Flatten(), Episode({}));
  EXPECT_SAME(empty.Reshape({0, 5})->GetTensor("t"), Counting({0, 5}));
}

TEST_P(Reshaping, AShortRequestCannotMakeEndlesslyManyMembers) {
  const Limits limits{.max_entries = 1000};
  const LimitScope scope(limits);
  const TensorDict wide = Stack({Dict({}, {int64_t{1} << 30})});
  EXPECT_ERROR(wide.Flatten(), kLimitExceeded, "--max-entries");
  EXPECT_ERROR(Grid().Reshape(Shape(40, 1)), kLimitExceeded, "--max-rank");
}

TEST_P(Reshaping, ATableOfManySectionsGivesWhatOneTensorDictGives) {
  const TensorDict all = OnDevice(Dict({{"x", Counting({600, 4, 1024})}}, {600, 4}));
  Table table;
  for (int64_t row = 0; row < 600; row += 50)
    ASSERT_OK(table.Append(all.Index(Slice{row, row + 50}).value(), std::nullopt));
  ASSERT_GT(table.ListSections().size(), 1);
  for (const BatchStep& step :
       std::vector<BatchStep>{AlongStep{1, -1}, AlongStep{-1, RowIndex::Rows({3, 0})},
                              AlongStep{-2, Slice{5, 9}}, FlattenStep{0, 1}}) {
    const Table view = table.View({step}, Demand::Everything()).value();
    EXPECT_SAME(view.Join(Demand::Everything()), ApplyBatchStep(all, step));
    EXPECT_FALSE(view.ids());
  }
}

}  // namespace
}  // namespace tdserve
