// Adding rows to a Table and dropping them.
//
// A full bounded table holds under 1.5 times its rows' bytes: closed blocks waste at most a
// twentieth, and the dropped rows of the first block and the room in the last at most a fifth each.
// Each copy made to keep it so is paid for by a like amount of appended rows.

#include <algorithm>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/table/block.h"
#include "core/table/table.h"

namespace tdserve {
namespace {

constexpr size_t kMaxBlocks = 64;

// A new block has room for a quarter as many rows as are stored, or twice as many as the last one
// got if that is fewer, but at least for this much...
constexpr int64_t kMinBlockBytes = int64_t{1} << 20;
constexpr int64_t kMinBlockRows = 1024;
// ...and for at most this share of a bound.
constexpr int64_t kBlocksPerBound = 6;
// It is closed early once it holds this many times the bytes that it was planned for.
constexpr int64_t kMaxOverfill = 2;

// Whether `td` holds what WeightOfRows can only guess at.
bool HasHostItems(const TensorDict& td) {
  return td.is_lazy_stack() || std::ranges::any_of(EntriesOf(td).items(), [](const auto& item) {
           const auto* nested = item.value.template get_if<TensorDict>();
           return nested != nullptr ? HasHostItems(*nested)
                                    : item.value.kind() == Kind::kNonTensorStack;
         });
}

}  // namespace

absl::Status Table::CloseLastBlock() {
  if (!last_is_open_) return absl::OkStatus();
  Block& last = blocks_.back();
  const int64_t used = WeightOfRows(last.td, 0, last.end);
  // Without memory for a smaller copy, it keeps its room until its rows are dropped.
  if (WeightOfBlock(last.td) - used > used / 20 && Compact(blocks_.size() - 1, 1).ok())
    return absl::OkStatus();
  Rows filled(Rows::Range{0, last.end, 1});
  TD_ASSIGN_OR_RETURN(last.td, TakeRows(last.td, filled));
  last_is_open_ = false;
  return absl::OkStatus();
}

// Adds an open block with room for `more`, which has that many bytes, or else `more` itself.
absl::Status Table::StartBlock(const TensorDict& more, int64_t bytes) {
  TD_RETURN_IF_ERROR(CloseLastBlock());
  const int64_t count = RowCount(more);
  const int64_t row_bytes = std::max<int64_t>(bytes / count, 1);
  const Block& recent = blocks_.back();
  int64_t capacity = std::max(std::min(rows() / 4, 2 * recent.end),
                              std::min(kMinBlockRows, kMinBlockBytes / row_bytes));
  if (max_rows_) capacity = std::min(capacity, *max_rows_ / kBlocksPerBound);

  // Spare room is only for speed, so it is never the reason why rows that fit are refused.
  std::optional<TensorDict> roomy;
  for (; count < capacity; capacity /= 2) {
    absl::StatusOr<TensorDict> made =
        CatchErrors([&] { return MakeBlock(more, capacity, recent.td, recent.begin, recent.end); });
    if (made.ok()) {
      roomy = *std::move(made);
      break;
    }
    if (!absl::IsResourceExhausted(made.status())) return made.status();
  }
  if (rows() == 0) blocks_.clear();
  blocks_.push_back(roomy ? Block{*roomy, 0, 0} : Block{more, 0, count});
  last_is_open_ = roomy.has_value();
  open_bytes_left_ = roomy ? kMaxOverfill * std::max(capacity * row_bytes, kMinBlockBytes) : 0;
  return absl::OkStatus();
}

absl::Status Table::AddRows(const TensorDict& more) {
  const int64_t count = RowCount(more);
  const int64_t bytes =
      std::max(tdserve::TensorBytes(more) + tdserve::NonTensorBytes(more), WeightOfBlock(more));
  if (!last_is_open_ || bytes > open_bytes_left_ ||
      !HasRoom(blocks_.back().td, blocks_.back().end, more)) {
    TD_RETURN_IF_ERROR(StartBlock(more, bytes));
  }
  if (!last_is_open_) return absl::OkStatus();
  Fill(blocks_.back().td, blocks_.back().end, more);
  blocks_.back().end += count;
  open_bytes_left_ -= bytes;
  // A block without a row to spare is read whole, so its jagged leaves must lose their spare room.
  return blocks_.back().end == RowCount(blocks_.back().td) ? CloseLastBlock() : absl::OkStatus();
}

int64_t Table::LiveWeight() const {
  int64_t live = 0;
  for (const Block& block : blocks_) live += WeightOfRows(block.td, block.begin, block.end);
  return live;
}

absl::Status Table::DropFront(int64_t count) {
  *this = Sliced(count, rows() - count);
  return rows() == 0 ? Compact(0, 1) : absl::OkStatus();
}

absl::Status Table::CompactBlocks() {
  if (blocks_.size() > kMaxBlocks) {
    const auto pair_rows = [&](size_t first) {
      return blocks_[first].rows() + blocks_[first + 1].rows();
    };
    TD_RETURN_IF_ERROR(Compact(
        std::ranges::min(std::views::iota(size_t{0}, blocks_.size() - 2), {}, pair_rows), 2));
  }
  if (rows() != max_rows_) return absl::OkStatus();
  const int64_t live = LiveWeight();
  if (WeightOfRows(blocks_.front().td, 0, blocks_.front().begin) > live / 5)
    TD_RETURN_IF_ERROR(Compact(0, 1));
  const Block& last = blocks_.back();
  const bool roomy = WeightOfBlock(last.td) - WeightOfRows(last.td, 0, last.end) > live / 5;
  return roomy ? CloseLastBlock() : absl::OkStatus();
}

absl::Status Table::Append(const TensorDict& more, std::optional<int64_t> max_rows) {
  if (max_rows && *max_rows < 1)
    return Error(Reason::kInvalidValue, "max_rows must be positive, got ", *max_rows);
  TD_RETURN_IF_ERROR(Table(more).CheckHasRows("append"));
  Table next = *this;
  if (max_rows) next.max_rows_ = max_rows;
  const TensorDict& first = blocks_.front().td;
  if (rows() == 0 && !first.is_lazy_stack() && EntriesOf(first).empty()) {
    // The first rows decide the keys.
    TD_RETURN_IF_ERROR(CheckStackedByRow(more));
    TD_ASSIGN_OR_RETURN(TensorDict model, JoinRows({more}, {}));
    next.blocks_ = {{std::move(model)}};
  }
  TD_RETURN_IF_ERROR(next.CheckHasRows("append to"));
  const Block& last = next.blocks_.back();
  TD_RETURN_IF_ERROR(CheckStackedByRow(last.td));
  TD_ASSIGN_OR_RETURN(const TensorDict conformed, Conform(more, last.td, last.end - 1));
  TD_RETURN_IF_ERROR(CheckBatchSize(
      WithRows(conformed.batch_size(),
               std::min(rows() + RowCount(more), next.max_rows_.value_or(INT64_MAX)))));
  TD_RETURN_IF_ERROR(CountElements({first_id_.value_or(0) + rows() + RowCount(more)}).status());

  TD_RETURN_IF_ERROR(
      CatchErrors([&] { return RowCount(more) > 0 ? next.AddRows(conformed) : absl::OkStatus(); }));
  if (const int64_t excess = next.rows() - next.max_rows_.value_or(next.rows()); excess > 0) {
    TD_RETURN_IF_ERROR(next.DropFront(excess));
  }
  // Compacting copies. If there is no memory for that now, a later append does it.
  next.CompactBlocks().IgnoreError();
  *this = std::move(next);
  CheckInvariants();
  return absl::OkStatus();
}

absl::StatusOr<Table> Table::TakeFront(int64_t count) {
  TD_RETURN_IF_ERROR(CheckStackedByRow(blocks_.front().td));
  Table taken = Sliced(0, count);
  Table left = *this;
  TD_RETURN_IF_ERROR(left.DropFront(count));
  // Neither side should keep a block of which it uses little. Without memory for a copy, it does.
  const auto is_sparse = [](const Table& table, int64_t held) {
    return held > 2 * table.LiveWeight();
  };
  if (is_sparse(taken, WeightOfBlock(taken.blocks_.back().td)))
    AsWrite([&] { return taken.Compact(0, taken.blocks_.size()); }).IgnoreError();
  const Block& front = left.blocks_.front();
  const int64_t dropped = WeightOfRows(front.td, 0, front.begin);
  // The size of dropped strings and members is not known, so for those it goes by their number.
  if ((dropped > kMinBlockBytes && is_sparse(left, dropped)) ||
      (front.begin > 2 * left.rows() && HasHostItems(front.td))) {
    left.Compact(0, 1).IgnoreError();
  }
  TD_ASSIGN_OR_RETURN(taken, taken.Share());
  *this = std::move(left);
  CheckInvariants();
  return taken;
}

absl::StatusOr<std::vector<Table>> Table::MapInPlace(BlockOperation operation,
                                                     const Table* operand) {
  Table closed = *this;
  // The outcome's blocks would keep the open one's room without knowing of it.
  closed.CloseLastBlock().IgnoreError();
  TD_ASSIGN_OR_RETURN(std::vector<Table> outcomes, closed.Map(operation, operand));
  outcomes.back().max_rows_ = max_rows_;
  *this = std::move(outcomes.back());
  CheckInvariants();
  outcomes.pop_back();
  return outcomes;
}

}  // namespace tdserve
