#include "core/table/table.h"

#include <deque>
#include <numeric>

#include "tests/support/random_tree.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

using Values = std::vector<int64_t>;

// Every kind of entry; each row is a function of its value.
TensorDict RowsOf(const Values& values, bool lazy = false) {
  std::vector<std::vector<int64_t>> ragged;
  std::vector<std::string> strings;
  for (const int64_t value : values) {
    ragged.emplace_back(value % 5, value);
    strings.push_back(absl::StrCat("row ", value));
  }
  const TensorDict dense =
      Dict({{"x", Longs(values)},
            {{"n", "wide"}, Longs(values).to(at::kUInt16).unsqueeze(1).expand({-1, 3})},
            {"j", Jagged(ragged)},
            {"s", Strings(strings)}},
           {std::ssize(values)});
  if (!lazy) return dense;
  std::vector<TensorDict> members;
  members.reserve(values.size());
  for (int64_t row = 0; row < std::ssize(values); ++row)
    members.push_back(dense.Index(row).value());
  return Stack(std::move(members));
}

Values Range(int64_t start, int64_t count) {
  Values values(count);
  std::iota(values.begin(), values.end(), start);
  return values;
}

TensorDict Whole(const Table& table) { return table.Join(Demand::Everything()).value(); }

// As the store does after each write.
void Compact(Table& table) {
  while (table.Compact()) {
  }
}

int64_t MostBlocks(const Table& table) {
  return std::ranges::max(table.columns().columns, {}, &Column::block_count).block_count();
}

class TableTest : public DeviceTest {
 protected:
  static Table Appended(int64_t appends, int64_t rows_each, std::optional<int64_t> max_rows) {
    Table table;
    for (int64_t i = 0; i < appends; ++i)
      EXPECT_OK(table.Append(OnDevice(RowsOf(Range(i * rows_each, rows_each))), max_rows));
    return table;
  }
};
ON_EACH_DEVICE(TableTest);

TEST_P(TableTest, RandomChangesMatchAPlainListAndSpareEarlierVersions) {
  for (uint32_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    RandomTrees random(seed, {});
    const bool lazy = seed % 3 == 0;
    const auto max_rows = seed % 2 == 0 ? std::optional(1 + random.Below(70)) : std::nullopt;
    Table table;
    std::deque<int64_t> model;
    int64_t next = 0;
    std::vector<std::pair<Table, Values>> earlier;
    for (int step = 0; step < 80; ++step) {
      const int64_t choice = model.empty() ? 0 : random.Below(8);
      if (choice < 5) {
        const Values added = Range(next, 1 + random.Below(choice == 0 ? 20 : 3));
        next += std::ssize(added);
        ASSERT_OK(table.Append(OnDevice(RowsOf(added, lazy)), max_rows));
        model.insert(model.end(), added.begin(), added.end());
        while (std::ssize(model) > max_rows.value_or(1000)) model.pop_front();
      } else if (choice == 5) {
        const int64_t count = 1 + random.Below(std::ssize(model));
        earlier.emplace_back(table.TakeFront(count).value(),
                             Values(model.begin(), model.begin() + count));
        model.erase(model.begin(), model.begin() + count);
      } else if (choice == 6) {
        const int64_t row = random.Below(std::ssize(model));
        model[row] += lazy ? 5 : 1;  // A member keeps its shapes; a jagged row need not.
        ASSERT_OK(table.SetRows(RowIndex::Rows({row}), RowsOf({model[row]})));
      } else {
        earlier.emplace_back(step % 2 == 0 ? table : table.Share(),
                             Values(model.begin(), model.end()));
      }
      if (seed % 4 > 0) Compact(table);
      ASSERT_EQ(table.rows(), std::ssize(model));
      ASSERT_EQ(table.ids().value_or(RowIds()).first, next - std::ssize(model));
    }
    if (!model.empty()) earlier.emplace_back(table, Values(model.begin(), model.end()));
    for (const auto& [version, values] : earlier) EXPECT_SAME(Whole(version), RowsOf(values, lazy));
  }
}

TEST_P(TableTest, BlocksAreReadAsTheirConcatenationWouldBe) {
  const Table table = Appended(20, 4, 50);
  ASSERT_GT(MostBlocks(table), 3);
  const TensorDict whole = RowsOf(Range(30, 50));
  const std::vector<std::vector<ViewStep>> views = {
      {RowIndex(-3)},
      {RowIndex(Slice{5, 40})},
      {RowIndex(Slice{5, 40, 7})},
      {RowIndex(Slice{9, 9})},
      {RowIndex::Rows({49, 0, 20, 0})},
      {RowIndex(50)},
      {DescendStep{"n"}, RowIndex(Slice{.start = 3}), RowIndex(0)},
      {RowIndex(Slice{.start = 10}), SelectStep{{"s", "j"}}, RowIndex::Rows({1, 30})},
      {ExcludeStep{{"x"}}},
      {DescendStep{"absent"}}};
  for (const std::vector<ViewStep>& steps : views) {
    const auto view = table.View(steps, Demand::Everything());
    EXPECT_SAME(view.ok() ? Whole(*view) : absl::StatusOr<TensorDict>(view.status()),
                ApplyView(whole, steps, Demand::Everything()));
  }
  EXPECT_SAME(table.GroupBy("s")->groups.rows(), whole);
  EXPECT_EQ(table.Header()->batch_size(), Shape{50});
  EXPECT_EQ(table.Describe()->at(2).shape, (Shape{50, 3}));
  EXPECT_EQ(table.TensorBytes(), TensorBytes(whole));
}

TEST_P(TableTest, ASharedTableAndItsSourceGrowApart) {
  Table source = Appended(2, 2, std::nullopt);
  Table copy = source.Share();
  ASSERT_OK(copy.Append(RowsOf({100}), {}));
  ASSERT_OK(source.Append(RowsOf({200}), {}));
  ASSERT_OK(copy.SetRows(RowIndex::Rows({0}), RowsOf({300})));
  EXPECT_SAME(Whole(source), RowsOf({0, 1, 2, 3, 200}));
  EXPECT_SAME(Whole(copy), RowsOf({300, 1, 2, 3, 100}));
}

TEST_P(TableTest, KeyOrderNeedNotMatchAndOneValueCountsForEachRow) {
  Table table(OnDevice(Dict({{"uid", NonTensor::Shared("a")}, {"x", Longs({1})}}, {1})));
  ASSERT_OK(table.Append(Dict({{"x", Longs({2, 3})}, {"uid", NonTensor::Shared("b")}}, {2}), {}));
  ASSERT_OK(table.Append(Stack({Dict({{"x", Scalar(4)}, {"uid", NonTensor::Shared("c")}})}), {}));
  EXPECT_SAME(Whole(table),
              Dict({{"uid", Strings({"a", "b", "b", "c"})}, {"x", Longs({1, 2, 3, 4})}}, {4}));
}

TEST_P(TableTest, RowsThatDoNotFitAreRefusedByKey) {
  Table table = Appended(1, 2, std::nullopt);
  const auto append_with = [&](const NestedKey& key, const Value& value) {
    TensorDict more = RowsOf({7});
    EXPECT_OK(value.is_none() ? more.Delete(key) : more.Set(key, value));
    return table.Append(more, {});
  };
  EXPECT_ERROR(append_with("x", Floats({1})), kIncompatible,
               R"(key "x": expected int64 rows of shape [], got float32)");
  EXPECT_ERROR(append_with({"n", "wide"}, Counting({1, 4}, at::kUInt16)), kIncompatible,
               R"(("n", "wide"): expected uint16 rows of shape [3], got uint16 rows of shape [4])");
  EXPECT_ERROR(append_with("j", Counting({1, 2, 2})), kIncompatible, R"(key "j": expected jagged)");
  EXPECT_ERROR(append_with("s", Longs({1})), kIncompatible, R"(key "s": expected non-tensor)");
  EXPECT_ERROR(append_with("extra", Longs({1})), kIncompatible, R"("extra" is not among)");
  EXPECT_ERROR(append_with({"n", "wide"}, Value()), kIncompatible, R"(("n", "wide") is missing)");
  EXPECT_ERROR(table.Append(Dict({}), {}), kIncompatible, "without a batch dimension");
  EXPECT_ERROR(table.Append(RowsOf({7}), 0), kInvalidValue, "max_rows");
  EXPECT_SAME(Whole(table), RowsOf({0, 1}));

  Table stack(RowsOf({1}, /*lazy=*/true));
  EXPECT_ERROR(stack.Append(RowsOf({2}, true).Exclude({"s"}).value(), {}), kIncompatible,
               R"("s" is missing)");
}

TEST_P(TableTest, BadRowWritesTouchNothing) {
  for (const bool lazy : {false, true}) {
    Table table(OnDevice(RowsOf(Range(0, 4), lazy)));
    const auto with = [](const NestedKey& key, const Value& value) {
      return Dict({{"x", Longs({9})}, {key, value}});
    };
    const RowIndex first = RowIndex::Rows({0});
    EXPECT_ERROR(table.SetRows(5, Dict({{"x", Scalar(9)}})), kIndexOutOfRange,
                 "row 5 is out of range for 4 rows");
    EXPECT_ERROR(table.SetRows(first, with({"n", "wide"}, Counting({1, 4}, at::kUInt16))),
                 kIncompatible, R"(key ("n", "wide"))");
    EXPECT_ERROR(table.SetRows(first, with({"n", "wide"}, Counting({1, 3}))), kIncompatible,
                 "got int64");
    EXPECT_ERROR(table.SetRows(first, with("s", Strings({"a", "b"}))), kIncompatible, R"(key "s")");
    EXPECT_ERROR(table.SetRows(first, with("new", Longs({1}))), kKeyNotFound, R"(key "new")");
    EXPECT_ERROR(table.UpdateRows({0, 4}, RowsOf({5, 5})), kIndexOutOfRange, "no row has had id 4");
    EXPECT_SAME(Whole(table), RowsOf(Range(0, 4), lazy));
  }
}

TEST_P(TableTest, UpdateRowsSkipsDroppedRowsAndTheLastOfARepeatWins) {
  Table table = Appended(4, 2, 4);
  EXPECT_EQ(table.UpdateRows({7, 0, 4, 7, 3}, RowsOf({10, 11, 12, 13, 14})).value(), 2);
  EXPECT_EQ(table.UpdateRows({1}, RowsOf({15})).value(), 1);
  EXPECT_SAME(Whole(table), RowsOf({12, 5, 6, 13}));
}

TEST_P(TableTest, ARowWriteCopiesNoOtherRowWhetherOrNotAReaderHoldsThem) {
  Table table(OnDevice(RowsOf(Range(0, 50'000))));
  const Table pinned = table;
  ASSERT_OK(table.SetRows(RowIndex::Rows({0}), OnDevice(RowsOf({1}))));  // Into columns.
  Values rows = Range(0, 48);
  for (int64_t& row : rows) row *= 1000;
  const TensorDict values = OnDevice(RowsOf(Range(7, 48)));
  {
    const MemoryBudget no_tensors(8, 8, /*max_metadata_bytes=*/100'000);
    const MemoryBudget::Scope scope(no_tensors, MemoryBudget::Use::kWrite);
    ASSERT_OK(table.SetRows(RowIndex::Rows(rows), values.Exclude({{"n", "wide"}}).value()));
  }
  const std::vector<ViewStep> written = {RowIndex::Rows(rows), ExcludeStep{{"n"}}};
  EXPECT_SAME(Whole(table.View(written, Demand::Everything()).value()), values.Exclude({"n"}));
  EXPECT_SAME(Whole(pinned), RowsOf(Range(0, 50'000)));
}

// Enough rows for many blocks, slabs that are used again, and sweeps that go round.
TEST_P(TableTest, RandomChangesToThousandsOfRowsMatchAPlainList) {
  for (uint32_t seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    RandomTrees random(seed, {});
    const auto max_rows = seed % 2 == 0 ? std::optional<int64_t>(9000) : std::nullopt;
    Values model = Range(0, 9000);
    Table table(OnDevice(RowsOf(model)));
    std::vector<std::pair<Table, Values>> earlier;
    for (int64_t step = 1; step <= 60; ++step) {
      const int64_t choice = model.empty() ? 0 : random.Below(8);
      const Values fresh = Range(step * 10'000, 1 + random.Below(step % 7 == 0 ? 5000 : 300));
      if (choice < 3) {
        ASSERT_OK(table.Append(OnDevice(RowsOf(fresh)), max_rows));
        model.insert(model.end(), fresh.begin(), fresh.end());
        model.erase(model.begin(),
                    model.end() - std::min(max_rows.value_or(INT64_MAX), std::ssize(model)));
      } else if (choice < 6) {
        Values rows;
        for (const int64_t value : fresh)
          model[rows.emplace_back(random.Below(std::ssize(model)))] = value;
        ASSERT_OK(table.SetRows(RowIndex::Rows(rows), RowsOf(fresh)));
      } else if (choice == 6) {
        const int64_t count = std::min(std::ssize(fresh), std::ssize(model));
        earlier.emplace_back(table.TakeFront(count).value(),
                             Values(model.begin(), model.begin() + count));
        model.erase(model.begin(), model.begin() + count);
      } else if (step > 30) {
        earlier.emplace_back(table, model);
      }
      Compact(table);
      if (model.empty()) continue;
      const Table::Sampled drawn = table.Sample({.count = 20, .seed = seed}).value();
      Values expected;
      for (const int64_t id : drawn.ids)
        expected.push_back(model[id - table.next_id() + table.rows()]);
      ASSERT_EQ(Dump(drawn.rows), Dump(RowsOf(expected))) << step;
    }
    earlier.emplace_back(table, model);
    for (const auto& [version, values] : earlier) EXPECT_SAME(Whole(version), RowsOf(values));
  }
}

TEST_P(TableTest, OneSharedValueStaysSharedUntilARowGetsAnother) {
  const auto rows = [](const char* uid) { return Dict({{"uid", NonTensor::Shared(uid)}}, {2}); };
  Table table(OnDevice(rows("a")));
  ASSERT_OK(table.Append(rows("a"), {}));
  ASSERT_OK(table.SetRows(Slice{0, 2}, rows("a")));
  EXPECT_SAME(Whole(table), Dict({{"uid", NonTensor::Shared("a")}}, {4}));
  ASSERT_OK(table.SetRows(Slice{1, 3}, rows("b")));
  EXPECT_SAME(Whole(table), Dict({{"uid", Strings({"a", "b", "b", "a"})}}, {4}));
  EXPECT_SAME(Whole(table.TakeFront(1).value()), Dict({{"uid", Strings({"a"})}}, {1}));
}

TEST_P(TableTest, IdsThatACrashMayHaveGivenAreSkippedAndEarlierOnesStillWork) {
  Table table = Appended(2, 2, 5);
  for (const int64_t min_next : {100, 200}) {
    RowIds ids = table.ids().value_or(RowIds());
    ids.min_next = min_next;
    table.set_ids(ids);
    EXPECT_EQ(table.next_id(), min_next);
    ASSERT_OK(table.Append(RowsOf({min_next}), {}));
  }
  // Rows 1, 2 and 3 have also had ids 97 to 99, and now have 196 to 198.
  EXPECT_EQ(
      table.UpdateRows({0, 1, 98, 198, 4, 100, 101}, RowsOf({9, 11, 12, 13, 9, 14, 9})).value(), 3);
  EXPECT_SAME(Whole(table), RowsOf({11, 12, 13, 14, 200}));
  ASSERT_OK(table.TakeFront(4));
  EXPECT_EQ(table.ids(), (RowIds{.first = 200, .min_next = 200}));
}

TEST_P(TableTest, ASeedDrawsTheSameRowsOnEveryDeviceAndFromAnyBlocks) {
  const Table blocks = Appended(30, 4, 100);
  const Table::Sampled drawn = blocks.Sample({.count = 5, .seed = 7}).value();
  // The first outputs of the standard's mt19937_64 for that seed, modulo 100, after the 20 dropped.
  std::mt19937_64 engine(7);  // NOLINT(bugprone-random-generator-seed)
  for (const int64_t id : drawn.ids) EXPECT_EQ(id, 20 + static_cast<int64_t>(engine() % 100));
  EXPECT_SAME(drawn.rows, RowsOf(drawn.ids));
  EXPECT_SAME(Table(RowsOf(Range(20, 100))).Sample({.count = 5, .seed = 7})->rows, drawn.rows);
  EXPECT_THAT(blocks.Sample({.count = 100, .replacement = false})->ids,
              testing::UnorderedElementsAreArray(Range(20, 100)));
  EXPECT_ERROR(blocks.Sample({.count = 101, .replacement = false}), kInvalidValue,
               "101 of 100 rows");
  EXPECT_ERROR(Table(RowsOf({})).Sample({.count = 1}), kInvalidValue, "1 of 0 rows");
}

TEST_P(TableTest, ABlockThatIsFilledToItsLastRowLosesItsSpareJaggedRoom) {
  const auto row = [](size_t length) { return Dict({{"j", Jagged({Values(length, 7)})}}, {1}); };
  Table table;
  std::vector<Values> expected = {Values(100, 7)};
  ASSERT_OK(table.Append(OnDevice(row(100)), 60));
  for (int i = 0; i < 12; ++i) {
    ASSERT_OK(table.Append(row(1), {}));
    expected.push_back({7});
    EXPECT_EQ(Whole(table).GetJagged("j")->values().numel(), 101 + i);
    EXPECT_SAME(Whole(table.Share()).Get("j"), Jagged(expected));
  }
}

TEST_P(TableTest, NewValuesStackedAlongALaterDimensionAreNotTakenForRows) {
  const TensorDict crosswise =
      Stack({Dict({{"j", Longs({1, 2})}}, {2}), Dict({{"j", Longs({3, 4})}}, {2})}, 1);
  Table jagged(OnDevice(Dict({{"j", Jagged({{0}, {0}})}}, {2})));
  ASSERT_OK(jagged.SetRows(Slice{}, crosswise));
  EXPECT_SAME(Whole(jagged).Get("j"), Jagged({{1, 3}, {2, 4}}));
  Table stack(OnDevice(Stack({Dict({{"j", Longs({0, 0})}}), Dict({{"j", Longs({0, 0})}})})));
  ASSERT_OK(stack.SetRows(Slice{}, crosswise));
  EXPECT_SAME(Whole(stack).Index(0)->Get("j"), Longs({1, 3}));
}

TEST_P(TableTest, TheFirstMembersMustAgreeWithEachOther) {
  EXPECT_ERROR(Table().Append(Stack({Dict({{"x", Scalar(1)}}), Dict({{"y", Scalar(1)}})}), {}),
               kIncompatible, R"("y" is not among)");
}

TEST_P(TableTest, ASampleOfALazyViewIsTheViewOfTheSample) {
  const Table stack(OnDevice(RowsOf(Range(0, 9), /*lazy=*/true)));
  const Table::Sampled drawn = stack.Sample({.count = 4}, {SelectStep{{"s", "x"}}}).value();
  EXPECT_SAME(drawn.rows, RowsOf(drawn.ids, /*lazy=*/true).Select({"s", "x"}));
}

TEST(Table, NeitherTakenNorLeftRowsKeepAMostlyUnusedBlock) {
  const MemoryBudget budget(int64_t{1} << 40, int64_t{1} << 40);
  const MemoryBudget::Scope scope(budget, MemoryBudget::Use::kWrite);
  const auto rows = [](int64_t count) {
    return Dict({{"x", Counting({count})}}, {count}).To(SimDevice()).value();
  };
  Table queue(rows(1'000'000));
  ASSERT_OK(queue.TakeFront(999'990));
  Compact(queue);
  EXPECT_EQ(budget.used_bytes(SimDevice()), 80);
  ASSERT_OK(queue.Append(rows(1), {}));
  const Table taken = queue.TakeFront(11).value();
  EXPECT_EQ(budget.used_bytes(SimDevice()), 88);
}

TEST(Table, AnEntryThatIsSetOnManyBlocksIsFreedWithEach) {
  const MemoryBudget budget(int64_t{1} << 40, int64_t{1} << 40);
  const MemoryBudget::Scope scope(budget, MemoryBudget::Use::kWrite);
  const auto rows = [](int64_t count) {
    return Dict({{"x", Counting({count, 8})}}, {count}).To(SimDevice()).value();
  };
  Table table;
  for (int i = 0; i < 60; ++i) ASSERT_OK(table.Append(rows(10), 600));
  {
    const Table operand(rows(600));
    ASSERT_OK(table.MapInPlace(
        [](const TensorDict&, const TensorDict& part) { return std::vector{part}; }, &operand));
  }
  for (int i = 0; i < 60; ++i) {
    ASSERT_OK(table.Append(rows(10), {}));
    Compact(table);
    ASSERT_LE(budget.used_bytes(SimDevice()), table.TensorBytes() * 3 / 2);
  }
}

// A budget of 256 rows, of which writes may use 224.
class TightBudget : public DeviceTest {
 protected:
  static constexpr int64_t kRowBytes = 1 << 18;

  static TensorDict Rows(int64_t first, int64_t count, bool jagged) {
    const at::Tensor data = Allocate({count, kRowBytes / 8}, at::kLong, device()).value();
    data.copy_(Counting({count, 1}).add(first).to(device()));
    const at::Tensor offsets = Counting({count + 1}).mul(kRowBytes / 8);
    return Dict(
        {{"x", jagged ? Value(JaggedTensor::Create(data.view(-1), offsets).value()) : data}},
        {count});
  }
  static int64_t ValueAt(const Table& table, int64_t row) {
    return table.ReadRows(row, 1)->Index(0)->GetTensor("x")->max().item<int64_t>();
  }

  const MemoryBudget budget_{256 * kRowBytes, 256 * kRowBytes};
  const MemoryBudget::Scope scope_{budget_, MemoryBudget::Use::kWrite};
};
ON_EACH_DEVICE(TightBudget);

TEST_P(TightBudget, NewRowsTakeThePlaceOfThoseDroppedFromOneLargeUpload) {
  for (const bool jagged : {false, true}) {
    for (const int64_t count : {1, 7, 24}) {
      Table table(Rows(0, 160, jagged));
      for (int64_t next = 160; next < 700; next += count) {
        ASSERT_OK(table.Append(Rows(next, count, jagged), 160)) << count << " rows at " << next;
        Compact(table);
        ASSERT_EQ(ValueAt(table, 0), next + count - 160);
      }
    }
  }
}

TEST_P(TightBudget, RowsOfANearlyFullStoreCanBeOverwrittenForEver) {
  for (const bool jagged : {false, true}) {
    RandomTrees random(1, {});
    Values model = Range(0, 200);
    Table table(Rows(0, 200, jagged));
    for (int64_t value = 1000; value < 1300; ++value) {
      const int64_t row = random.Below(200);
      ASSERT_OK(table.SetRows(RowIndex::Rows({row}), Rows(value, 1, jagged))) << value;
      model[row] = value;
      Compact(table);
    }
    for (int64_t row = 0; row < 200; ++row) EXPECT_EQ(ValueAt(table, row), model[row]);
  }
}

TEST_P(TightBudget, ManyColumnsThatAreOverwrittenLeaveTheRestOfTheBudgetFree) {
  const auto rows = [](int64_t count) {
    Entries entries;
    for (const char* key : {"a", "b", "c", "d"})
      entries.emplace_back(key, Allocate({count, 128}, at::kLong, device()).value());
    return Dict(entries, {count});
  };
  Table table(rows(12'000));
  const int64_t stored = budget_.used_bytes(device());
  RandomTrees random(2, {});
  for (int write = 0; write < 200; ++write) {
    Values picked(64);
    for (int64_t& row : picked) row = random.Below(12'000);
    ASSERT_OK(table.SetRows(RowIndex::Rows(picked), rows(64)));
    Compact(table);
    ASSERT_LE(budget_.used_bytes(device()), stored + (stored / 7)) << write;
  }
}

TEST_P(TightBudget, ColumnsThatAreOverwrittenTogetherShareTheRoomThatIsLeft) {
  const auto rows = [](int64_t count) {
    Entries entries;
    for (int key = 0; key < 16; ++key)
      entries.emplace_back(absl::StrCat(key), Allocate({count, 128}, at::kLong, device()).value());
    return Dict(entries, {count});
  };
  const int64_t row_count = RoomForWrites(device()) / (16 * 128 * 8) * 9 / 10;
  Table table(rows(row_count));
  RandomTrees random(3, {});
  for (int write = 0; write < 200; ++write) {
    Values picked(16);
    for (int64_t& row : picked) row = random.Below(row_count);
    ASSERT_OK(table.SetRows(RowIndex::Rows(picked), rows(16))) << write;
    Compact(table);
  }
}

TEST(Table, RowsThatSharedAValueAreStillSavedAsOneAfterAnotherIsAppended) {
  const auto rows = [](const char* text, int64_t count) {
    return Dict({{"text", NonTensor::Shared(text)}}, {count});
  };
  Table table(rows("a", 10'000'000));
  ASSERT_OK(table.Append(rows("b", 1), {}));
  ASSERT_EQ(table.ListSections().size(), 2);
  EXPECT_SAME(table.ReadRows(0, table.ListSections()[0].rows()), rows("a", 10'000'000));
  const MemoryBudget budget(1 << 20, 0, /*max_metadata_bytes=*/1 << 20);
  const MemoryBudget::Scope scope(budget, MemoryBudget::Use::kWrite);
  EXPECT_ERROR(table.SetRows(Slice{0, 1}, rows("c", 1)), kOutOfMemory, R"(key "text")");
}

TEST(Table, BlocksAndSectionsAreCutWhenOverwritesMakeTheirRowsLonger) {
  Table table(Dict({{"j", Jagged(std::vector<Values>(512))}}, {512}));
  const TensorDict long_row = Dict({{"j", Jagged({Values(16'384)})}}, {1});
  for (int64_t row = 0; row < 512; ++row) {
    ASSERT_OK(table.SetRows(RowIndex::Rows({row}), long_row));
    Compact(table);
  }
  EXPECT_GE(MostBlocks(table), 64 / 8);
  for (const Sections::Section& section : table.ListSections()) EXPECT_LE(section.rows(), 128);
}

TEST(Table, AValueOfTheWrongShapeIsRefusedWithItsTrueShape) {
  Table table(Dict({{"x", Counting({5, 3})}}, {5, 3}));
  ASSERT_OK(table.TakeFront(1));
  const Table operand(Dict({{"y", Counting({4, 2})}}, {4}));
  const auto update = [](TensorDict td,
                         const TensorDict& other) -> absl::StatusOr<std::vector<TensorDict>> {
    TD_RETURN_IF_ERROR(td.Update(other));
    return std::vector{td};
  };
  EXPECT_ERROR(table.MapInPlace(update, &operand), kIncompatible,
               "[4, 3], got a tensor of shape [4, 2]");
}

TEST(Table, SamplingIsUniform) {
  const Table table(Dict({}, {10}));
  for (const bool replacement : {false, true}) {
    Values counts(10);
    for (uint64_t seed = 0; seed < 2000; ++seed) {
      const Table::Sampled drawn = table.Sample({5, replacement, seed}).value();
      for (const int64_t id : drawn.ids) ++counts[id];
    }
    EXPECT_THAT(counts, testing::Each(testing::AllOf(testing::Gt(900), testing::Lt(1100))));
  }
}

TEST(Table, AFullBufferHoldsAtMostHalfAgainItsRowsBytes) {
  for (const int64_t max_rows : {1, 7, 100, 1000}) {
    RandomTrees random(max_rows, {});
    const MemoryBudget budget(int64_t{1} << 40, int64_t{1} << 40);
    const MemoryBudget::Scope scope(budget, MemoryBudget::Use::kWrite);
    // The rows grow a hundredfold and shrink again.
    const auto rows = [&](int64_t count, int64_t step) {
      const at::Tensor offsets = Counting({count + 1}).mul(step / 200 % 2 == 0 ? 10 : 1000);
      const JaggedTensor tokens =
          JaggedTensor::Create(at::zeros({offsets[count].item<int64_t>()}), offsets).value();
      return Dict({{"x", at::zeros({count, 16})}, {"j", tokens}}, {count}).To(SimDevice()).value();
    };
    Table table(rows(2 * max_rows, 0));
    for (int64_t step = 0; step < 800; ++step) {
      ASSERT_OK(table.Append(rows(1 + random.Below(step % 50 == 0 ? 300 : 12), step), max_rows));
      Compact(table);
      ASSERT_LE(budget.used_bytes(SimDevice()), table.TensorBytes() * 3 / 2)
          << max_rows << " rows, step " << step;
    }
  }
}

TEST(Table, AppendingAndSamplingCostNoMoreInALargeTable) {
  const TensorDict eight = RowsOf(Range(0, 8)).To(SimDevice()).value();
  Table table;
  const auto kernels_per_append = [&](int64_t up_to_rows) {
    const int64_t appends = (up_to_rows - table.rows()) / 8;
    sim::TakeCounters();
    for (int64_t i = 0; i < appends; ++i) EXPECT_OK(table.Append(eight, {}));
    return static_cast<double>(sim::TakeCounters().kernels) / static_cast<double>(appends);
  };
  const double small = kernels_per_append(10'000);
  EXPECT_LE(kernels_per_append(200'000), small * 1.05);
  EXPECT_LE(MostBlocks(table), 200'000 / 1024);

  const MemoryBudget little(20'000, 2000);
  const MemoryBudget::Scope scope(little, MemoryBudget::Use::kRead);
  EXPECT_OK(table.Sample({.count = 16}));
}

TEST(Table, BlocksDoNotPileUpWhenEachAppendClosesOne) {
  Table table;
  for (int64_t i = 0; i < 300; ++i) {
    ASSERT_OK(table.Append(RowsOf({i}), {}));
    table = table.Share();
  }
  EXPECT_EQ(MostBlocks(table), 1);
  EXPECT_SAME(Whole(table), RowsOf(Range(0, 300)));
}

TEST(Table, OneMemberOfASelectedStackTakesNoMemoryForTheOthers) {
  const auto member = [](int64_t i) { return Dict({{"g", Scalar(i)}, {"x", Counting({i % 7})}}); };
  std::vector<TensorDict> members(10'000);
  for (int64_t i = 0; i < 10'000; ++i) members[i] = member(i);
  const Table alike(Stack(members));
  Table appended = alike.Share();
  ASSERT_OK(appended.Append(Stack({member(0)}), {}));
  members.back() = Dict({{"x", Counting({1})}});
  const Table unlike(Stack(members));
  Table changed = unlike.Share();
  ASSERT_OK(changed.TakeFront(1));
  const std::vector<ViewStep> steps = {SelectStep{{"g"}}, RowIndex(5)};
  EXPECT_ERROR(unlike.View(steps, Demand::Everything()), kKeyNotFound, "g");
  EXPECT_ERROR(changed.View(steps, Demand::Everything()), kKeyNotFound, "g");

  const MemoryBudget budget(1 << 20, 0, /*max_metadata_bytes=*/10'000);
  const MemoryBudget::Scope scope(budget, MemoryBudget::Use::kRead);
  for (const Table& table : {alike, appended})
    EXPECT_SAME(Whole(table.View(steps, Demand::Everything()).value()), Dict({{"g", Scalar(5)}}));
}

}  // namespace
}  // namespace tdserve
