// Adding rows to a Table, dropping them, and getting their memory back.
//
// A full bounded table that is only appended to holds under 1.5 times its rows' bytes. In each
// column, closed blocks waste at most a twentieth; and the dropped rows of the first block, the
// room in the last and the gaps in slabs at most an eighth each.

#include <algorithm>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/model/lookup.h"
#include "core/table/conform.h"
#include "core/table/table.h"

namespace tdserve {
namespace {

// New blocks have room for a quarter as many rows as are stored, but at least for this much of all
// columns together...
constexpr int64_t kMinPlannedBytes = int64_t{1} << 20;
constexpr int64_t kMinPlannedRows = 1024;
// ...and for at most this share of a bound, which a full table can waste without being compacted.
constexpr int64_t kBlocksPerBound = 10;

// How much of what its rows take a column may waste in each way.
constexpr double kWasteWhenFull = 1.0 / 8;
constexpr double kWasteOtherwise = 1;

int64_t PlannedRows(const TensorDict& more, int64_t stored_rows, std::optional<int64_t> max_rows) {
  const int64_t count = RowCount(more);
  const int64_t row_bytes = std::max<int64_t>(WeightOfRows(more, 0, count) / count, 1);
  const int64_t planned =
      std::max(stored_rows / 4, std::min(kMinPlannedRows, kMinPlannedBytes / row_bytes));
  return max_rows ? std::min(planned, *max_rows / kBlocksPerBound) : planned;
}

void DropFront(int64_t count, ColumnSet& set, Sections& sections) {
  for (Column& column : set.columns) column.DropFront(count);
  set.rows -= count;
  sections.DropFront(count);
}

// The keys and forms of a new table. An empty list says nothing about the rows to come, so it is
// kept as an empty non-tensor stack, which Reconcile lets the first rows replace.
absl::StatusOr<TensorDict> SchemaOfFirst(const TensorDict& more, const InferredKeys& inferred) {
  TD_RETURN_IF_ERROR(CheckStackedByRow(more));
  if (RowCount(more) > 0 || more.batch_dims() > 1) return JoinRows({more}, {});
  TD_ASSIGN_OR_RETURN(const ColumnSet set, ColumnSet::Like(more));
  return set.Assemble(0, [&](const Column& column, Path path) -> Value {
    const bool is_list =
        IsLeafNonTensor(column.model().kind()) && ShapeOf(column.model()).size() == 1;
    return is_list && inferred.Find(path) ? NonTensor::Stack({}) : column.model();
  });
}

// As Conform, and changes the form of any column that the rows need changed.
absl::StatusOr<TensorDict> ConformBoth(const TensorDict& more, const TensorDict& model,
                                       const InferredKeys& inferred, bool has_had_rows,
                                       ColumnSet& set, Sections& sections) {
  absl::flat_hash_map<const Value*, size_t> numbers;
  bool has_changed = false;
  const auto adapt = [&](const Value& rows, Path path, int64_t dims) -> absl::StatusOr<Value> {
    if (numbers.empty()) numbers = set.NumberColumns();
    const auto number = numbers.find(Find(set.schema.get<TensorDict>(), path)->entry);
    if (number == numbers.end()) return Value();
    Column& column = set.columns[number->second];
    TD_ASSIGN_OR_RETURN(Reconciled reconciled, Reconcile(rows, RowsIn(column),
                                                         {.inferred = inferred.Find(path),
                                                          .batch_dims = dims,
                                                          .may_change_column = RowCount(more) > 0,
                                                          .has_had_rows = has_had_rows}));
    if (!reconciled.stored.is_none()) {
      has_changed = true;
      TD_ASSIGN_OR_RETURN(column, Column::Of(reconciled.stored));
    }
    return std::move(reconciled.rows);
  };
  TD_ASSIGN_OR_RETURN(TensorDict conformed,
                      CatchErrors([&] { return Conform(more, model, adapt); }));
  if (!has_changed) return conformed;
  TD_RETURN_IF_ERROR(set.RebuildSchema());
  if (set.rows > 0) sections.CutAgain(set.Weigh(0, set.rows));
  return conformed;
}

// For a table without rows: decides which non-tensor columns are one shared value.
absl::Status StartColumns(absl::Span<const Value* const> added, const AppendHints& hints,
                          ColumnSet& set) {
  if (std::ranges::none_of(added, IsNonTensor, &Value::kind)) return absl::OkStatus();
  size_t next = 0;
  const auto start = [&](const Column&, Path path) -> absl::StatusOr<Value> {
    const Value& rows = *added[next];
    Column& column = set.columns[next++];
    if (rows.kind() == Kind::kNonTensorData && hints.keep_shared && !hints.inferred.Find(path)) {
      column = Column::Uniform(rows.get<NonTensor>(), 0);
    } else if (IsNonTensor(rows.kind())) {
      column = Column(NonTensor::Stack({}, ShapeOf(column.model())).value());
    }
    return column.model();
  };
  TD_ASSIGN_OR_RETURN(set.schema, set.Assemble(0, start));
  return absl::OkStatus();
}

}  // namespace

absl::Status Table::Append(const TensorDict& given, std::optional<int64_t> max_rows,
                           const AppendHints& hints) {
  if (max_rows && *max_rows < 1)
    return Error(Reason::kInvalidValue, "max_rows must be positive, got ", *max_rows);
  TD_RETURN_IF_ERROR(Table(given).CheckHasRows("append"));
  TD_ASSIGN_OR_RETURN(const TensorDict more, NarrowFloats(given, hints.inferred));
  Table next = *this;
  if (max_rows) next.max_rows_ = max_rows;
  if (rows() == 0 && !form().is_lazy_stack() && EntriesOf(form()).empty()) {
    TD_ASSIGN_OR_RETURN(next.whole_, SchemaOfFirst(more, hints.inferred));
  }
  TD_RETURN_IF_ERROR(next.CheckHasRows("append to"));
  TD_RETURN_IF_ERROR(CheckStackedByRow(next.form()));
  // Of a lazy stack, only a member can say what the next must hold.
  TD_ASSIGN_OR_RETURN(const TensorDict model, !is_whole() && columns().has_lazy_stack
                                                  ? ReadRows(rows() - 1, 1)
                                                  : next.form());
  TD_ASSIGN_OR_RETURN(ByColumn content, next.ToColumns());
  TD_ASSIGN_OR_RETURN(
      const TensorDict conformed,
      ConformBoth(more, model, hints.inferred, next_id() > 0, content.set, content.sections));
  const int64_t count = RowCount(more);
  const int64_t kept_rows = std::min(rows() + count, next.max_rows_.value_or(INT64_MAX));
  TD_RETURN_IF_ERROR(CheckBatchSize(WithRows(conformed.batch_size(), kept_rows)));
  TD_RETURN_IF_ERROR(CountElements({next_id() + count}).status());

  if (count > 0) {
    const Value whole = conformed;
    const std::vector<const Value*> added = ColumnsOf(whole);
    const int64_t uniform_count = content.set.CountUniform();
    const int64_t planned_rows = PlannedRows(conformed, rows(), next.max_rows_);
    TD_RETURN_IF_ERROR(CatchErrors([&]() -> absl::Status {
      if (rows() == 0) TD_RETURN_IF_ERROR(StartColumns(added, hints, content.set));
      for (size_t i = 0; i < added.size(); ++i)
        TD_RETURN_IF_ERROR(content.set.columns[i].Append(*added[i], planned_rows));
      return content.set.UpdateSchema();
    }));
    content.set.rows += count;
    // Rows that share a value are saved as that value, unless their section has others too.
    if (content.set.CountUniform() != uniform_count) content.sections.CloseLast();
    content.sections.Append(conformed, content.set.WeightOfAppended(added));
  }
  const int64_t excess = content.set.rows - kept_rows;
  if (excess > 0) DropFront(excess, content.set, content.sections);
  if (next.ids_) {
    next.ids_->MakeWayForMore(rows());
    next.ids_->DropFront(excess);
  }
  next.Replace(std::move(content));
  *this = std::move(next);
  return absl::OkStatus();
}

absl::StatusOr<Table> Table::TakeFront(int64_t count) {
  TD_RETURN_IF_ERROR(CheckStackedByRow(form()));
  TD_ASSIGN_OR_RETURN(ByColumn left, ToColumns());
  ByColumn taken{left.set.Slice(0, count), left.sections.Slice(0, count)};
  // The taken rows may be kept for long, so they should not hold much else.
  for (Column& column : taken.set.columns) {
    while (column.Compact(kWasteOtherwise, 0)) {
    }
  }
  Table result = With(std::move(taken));
  result.max_rows_.reset();
  DropFront(count, left.set, left.sections);
  Replace(std::move(left));
  if (ids_) ids_->DropFront(count);
  return result;
}

bool Table::Compact() {
  if (is_whole()) return false;
  // A table that is still growing, or a queue, needs room and would only make it again.
  const bool is_full = rows() == max_rows_;
  const double share = is_full ? kWasteWhenFull : kWasteOtherwise;
  const int64_t min_bytes = is_full ? 0 : 2 * kMinPlannedBytes;
  const auto may_need_it = [&](const Column& column) {
    return column.MayNeedCompacting(share, min_bytes);
  };
  if (std::ranges::none_of(columns().columns, may_need_it)) return false;
  ByColumn content = *by_column_;
  // Many columns in one step, or a wide table would be copied once for each.
  const c10::Device where = device().value_or(c10::kCPU);
  const int64_t room = RoomForWrites(where);
  bool has_rewritten = false;
  for (Column& column : content.set.columns) {
    has_rewritten |= column.Compact(share, min_bytes);
    if (has_rewritten && room - RoomForWrites(where) >= kMaxCompactedBytes) break;
  }
  Replace(std::move(content));
  return has_rewritten;
}

void Table::FreeSpareRoom() {
  if (is_whole()) return;
  ByColumn content = *by_column_;
  for (Column& column : content.set.columns) column.FreeSpareRoom();
  Replace(std::move(content));
}

absl::StatusOr<std::vector<Table>> Table::MapInPlace(KeyOperation operation, const Table* operand) {
  // An operation may put one column under two keys, which must not be appended to in one place.
  TD_ASSIGN_OR_RETURN(std::vector<Table> outcomes, Share().Map(operation, operand));
  outcomes.back().max_rows_ = max_rows_;
  *this = std::move(outcomes.back());
  outcomes.pop_back();
  return outcomes;
}

}  // namespace tdserve
