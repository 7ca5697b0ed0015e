// Making the chunks that a RowStore is given: from new cells, and by compaction.

#include <algorithm>
#include <atomic>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/queue/row_store.h"
#include "core/table/conform.h"

namespace tdserve {
namespace {

// A chunk's record, its places in the maps, and a tensor's header.
constexpr int64_t kChunkRecordBytes = 640;
// A cell's place in its row, with room to grow, its owner and its number on the host.
constexpr int64_t kCellBytes = (2 * sizeof(QueueRow::Cell)) + sizeof(RowId) + sizeof(Cells::Number);
// All the keys of a queue's columns must fit in one reply.
constexpr size_t kMaxColumnKeyBytes = 1024;
// Less waste is not worth a copy: a queue that is drained in order frees it by itself.
constexpr int64_t kToleratedWaste = int64_t{16} << 20;

// Keeping a small leaf of an upload would keep all the others, which other rows' fates decide.
absl::StatusOr<Value> InOwnStorage(const Value& leaf, c10::Device device) {
  if (!IsTensor(leaf.kind())) return leaf;
  if (IsPlain(DataOf(leaf)) && DataOf(leaf).device() == device && !SharesItsStorage(leaf))
    return leaf;
  TD_ASSIGN_OR_RETURN(at::Tensor copy, CopyTo(DataOf(leaf), device));
  return WithData(leaf, std::move(copy));
}

}  // namespace

absl::Status CheckColumnKey(const NestedKey& key) {
  TD_RETURN_IF_ERROR(CheckKey(key));
  if (key.Join(".").size() <= kMaxColumnKeyBytes) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, "a column's key has more than ", kMaxColumnKeyBytes,
               " bytes");
}

absl::StatusOr<std::shared_ptr<LogChunk>> RowStore::MakeChunk(size_t column, Cells cells,
                                                              std::vector<RowId> owners) const {
  static std::atomic<uint64_t> last_number = 0;
  const int64_t count = std::ssize(owners);
  if (count > UINT32_MAX) return Error(Reason::kLimitExceeded, count, " rows are too many at once");
  auto chunk = std::make_shared<LogChunk>();
  chunk->row_bytes = kCellBytes + (column == 0 ? row_bytes_ : 0);
  // The directory has a second copy of each key.
  chunk->charge.Add(kChunkRecordBytes + (count * chunk->row_bytes) +
                    (column == 0 ? NonTensorBytesOfRows(cells.rows, 0, count) : 0));
  TD_ASSIGN_OR_RETURN(cells.rows, InOwnStorage(cells.rows, device_));
  if (!HasOneNumberPerRow(cells.rows)) cells.numbers = {};
  chunk->weight = WeightOfRows(cells.rows, 0, count) + (count * chunk->row_bytes);
  chunk->cells = std::move(cells);
  chunk->owners = std::move(owners);
  chunk->number = ++last_number;
  return chunk;
}

absl::Status RowStore::CheckNewColumn(const NestedKey& key, size_t number) const {
  TD_RETURN_IF_ERROR(
      CheckLimit(&Limits::max_queue_columns, static_cast<int64_t>(number) + 1, "columns"));
  TD_RETURN_IF_ERROR(CheckColumnKey(key));
  if (!NumbersUnder(key).empty())
    return Error(Reason::kKeyConflict, "other columns lie under it, so it cannot be one itself");
  for (size_t depth = 1; depth < key.size(); ++depth) {
    if (const NestedKey parent = KeyOf(Path(key.parts()).first(depth)); NumberOf(parent))
      return Error(Reason::kKeyConflict, parent, " is a column, so nothing can lie under it");
  }
  return absl::OkStatus();
}

// The incoming rows in their column's form. If that has to change, `write` gets the old cells anew.
absl::StatusOr<Value> RowStore::Fit(const IncomingColumn& incoming, ColumnWrite& write) const {
  const Column& column = columns_[write.column];
  const absl::Status mismatch = CheckSameForm(incoming.cells.rows, column.model);
  if (mismatch.ok()) return incoming.cells.rows;
  std::vector<RowId> ids;
  const auto join = [&](bool /*wanted*/) {
    ids.clear();
    for (const auto& [id, row] : rows_) {
      if (row.Find(write.column) != nullptr) ids.push_back(id);
    }
    return Gather::Join(PlanColumn(write.column, ids), /*may_share=*/true);
  };
  TD_ASSIGN_OR_RETURN(Reconciled reconciled,
                      Reconcile(incoming.cells.rows, {column.model, column.live_rows, join},
                                {.inferred = incoming.inferred,
                                 .may_change_column = write.column != 0,
                                 .takes_any_length = true}));
  if (reconciled.rows.is_none()) return mismatch;
  if (reconciled.stored.is_none()) return std::move(reconciled.rows);
  TD_ASSIGN_OR_RETURN(write.chunks.emplace_back(),
                      MakeChunk(write.column, {std::move(reconciled.stored)}, std::move(ids)));
  return std::move(reconciled.rows);
}

absl::StatusOr<std::vector<ColumnWrite>> RowStore::Prepare(
    absl::Span<const IncomingColumn* const> incoming, absl::Span<const RowId> owners) const {
  std::vector<ColumnWrite> writes;
  size_t column_count = columns_.size();
  const auto prepare = [&](const IncomingColumn& column) -> absl::Status {
    const std::optional<size_t> number = NumberOf(column.key);
    ColumnWrite write{number ? *number : column_count++, column.key};
    Cells cells = column.cells;
    if (number) {
      TD_ASSIGN_OR_RETURN(cells.rows, Fit(column, write));
    } else {
      TD_RETURN_IF_ERROR(CheckNewColumn(column.key, write.column));
      // Members of a lazy stack may disagree on whether a key is a leaf.
      for (const ColumnWrite& other : writes) {
        if (other.key.StartsWith(column.key) || column.key.StartsWith(other.key))
          return Error(Reason::kKeyConflict, "it overlaps the column ", other.key);
      }
    }
    std::vector<RowId> own;
    own.reserve(column.positions.size());
    for (const int64_t position : column.positions) own.push_back(owners[position]);
    TD_ASSIGN_OR_RETURN(write.chunks.emplace_back(),
                        MakeChunk(write.column, std::move(cells), std::move(own)));
    if (!number || write.chunks.size() > 1) {
      TD_ASSIGN_OR_RETURN(write.model, WithoutRows(write.chunks.back()->cells.rows));
    }
    writes.push_back(std::move(write));
    return absl::OkStatus();
  };
  for (const IncomingColumn* column : incoming) {
    const absl::Status status = CatchErrors([&] { return prepare(*column); });
    if (!status.ok()) return WithContext(status, absl::StrCat("column ", column->key));
  }
  return writes;
}

absl::StatusOr<std::shared_ptr<LogChunk>> RowStore::CopyCells(size_t column,
                                                              std::vector<RowId> ids) const {
  const Gather::Part part = PlanColumn(column, ids);
  Cells cells;
  TD_ASSIGN_OR_RETURN(cells.rows, Gather::Join(part, /*may_share=*/false));
  for (const RowRun& run : part.runs) {
    const std::vector<Cells::Number>& from = part.chunks[run.source]->cells.numbers;
    if (from.empty()) break;
    cells.numbers.insert(cells.numbers.end(), from.begin() + run.start,
                         from.begin() + run.start + run.count);
  }
  return MakeChunk(column, std::move(cells), std::move(ids));
}

// Each byte that it copies frees more than another, so writes pay for it.
absl::StatusOr<std::vector<ColumnWrite>> RowStore::PrepareCompaction() const {
  std::vector<ColumnWrite> writes;
  const int64_t tolerated = std::min(kToleratedWaste, RoomForWrites(device_) / 4);
  if (held_weight_ - live_weight_ <= std::max(live_weight_, tolerated)) return writes;

  // For each column, lists of rows that each fill about a block.
  absl::btree_map<size_t, std::vector<std::pair<std::vector<RowId>, int64_t>>> blocks;
  int64_t copied = 0;
  for (const auto& [number, column] : sparse_chunks_) {
    const LogChunk& chunk = *columns_[column].chunks.at(number);
    auto& lists = blocks[column];
    for (const int64_t row : LiveRowsOf(column, chunk)) {
      if (lists.empty() || lists.back().second >= kMaxBlockBytes) lists.emplace_back();
      lists.back().first.push_back(chunk.owners[row]);
      lists.back().second += chunk.WeightOf(row);
    }
    copied += chunk.live_weight;
    if (copied >= tolerated) break;
  }
  for (auto& [column, lists] : blocks) {
    ColumnWrite& write = writes.emplace_back(ColumnWrite{.column = column});
    for (auto& [ids, weight] : lists) {
      TD_ASSIGN_OR_RETURN(write.chunks.emplace_back(), CopyCells(column, std::move(ids)));
    }
  }
  return writes;
}

}  // namespace tdserve
