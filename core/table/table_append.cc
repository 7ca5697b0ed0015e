// Adding rows to a Table, dropping them, and getting their memory back.
//
// A full bounded table that is only appended to holds under 1.5 times its rows' bytes. In each
// column, closed blocks waste at most a twentieth; and the dropped rows of the first block, the
// room in the last and the gaps in slabs at most an eighth each.

#include <algorithm>

#include "core/base/limits.h"
#include "core/base/shape.h"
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

}  // namespace

absl::Status Table::Append(const TensorDict& more, std::optional<int64_t> max_rows) {
  if (max_rows && *max_rows < 1)
    return Error(Reason::kInvalidValue, "max_rows must be positive, got ", *max_rows);
  TD_RETURN_IF_ERROR(Table(more).CheckHasRows("append"));
  Table next = *this;
  if (max_rows) next.max_rows_ = max_rows;
  if (rows() == 0 && !form().is_lazy_stack() && EntriesOf(form()).empty()) {
    // The first rows decide the keys.
    TD_RETURN_IF_ERROR(CheckStackedByRow(more));
    TD_ASSIGN_OR_RETURN(next.whole_, JoinRows({more}, {}));
  }
  TD_RETURN_IF_ERROR(next.CheckHasRows("append to"));
  TD_RETURN_IF_ERROR(CheckStackedByRow(next.form()));
  // Of a lazy stack, only a member can say what the next must hold.
  TD_ASSIGN_OR_RETURN(const TensorDict model, !is_whole() && columns().has_lazy_stack
                                                  ? ReadRows(rows() - 1, 1)
                                                  : next.form());
  TD_ASSIGN_OR_RETURN(const TensorDict conformed, Conform(more, model));
  const int64_t count = RowCount(more);
  const int64_t kept_rows = std::min(rows() + count, next.max_rows_.value_or(INT64_MAX));
  TD_RETURN_IF_ERROR(CheckBatchSize(WithRows(conformed.batch_size(), kept_rows)));
  TD_RETURN_IF_ERROR(CountElements({next_id() + count}).status());

  TD_ASSIGN_OR_RETURN(ByColumn content, next.ToColumns());
  if (count > 0) {
    const Value whole = conformed;
    const std::vector<const Value*> added = ColumnsOf(whole);
    const int64_t uniform_count = content.set.CountUniform();
    const int64_t planned_rows = PlannedRows(conformed, rows(), next.max_rows_);
    TD_RETURN_IF_ERROR(CatchErrors([&]() -> absl::Status {
      for (size_t i = 0; i < added.size(); ++i) {
        Column& column = content.set.columns[i];
        // Appended rows come back as a list, whether or not those at hand have one value.
        if (rows() == 0 && IsNonTensor(column.model().kind()))
          column = Column(NonTensor::Stack({}, ShapeOf(column.model())).value());
        TD_RETURN_IF_ERROR(column.Append(*added[i], planned_rows));
      }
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

absl::StatusOr<std::vector<Table>> Table::MapInPlace(KeyOperation operation, const Table* operand) {
  // An operation may put one column under two keys, which must not be appended to in one place.
  TD_ASSIGN_OR_RETURN(std::vector<Table> outcomes, Share().Map(operation, operand));
  outcomes.back().max_rows_ = max_rows_;
  *this = std::move(outcomes.back());
  outcomes.pop_back();
  return outcomes;
}

}  // namespace tdserve
