#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <absl/time/time.h>

#include "core/queue/incoming.h"

namespace tdserve {

// Rises with each row that is added, so it orders the rows by age.
using RowId = int64_t;
inline constexpr RowId kNoRow = -1;

// The cells of one column that were written together. Only its counts of live ones ever change.
struct LogChunk : std::enable_shared_from_this<LogChunk> {
  int64_t WeightOf(int64_t row) const { return WeightOfRows(cells.rows, row, row + 1) + row_bytes; }
  int64_t ValueBytes() const { return weight - (std::ssize(owners) * row_bytes); }

  Cells cells;
  std::vector<RowId> owners;  // For each of its rows, the one that it was written to, or kNoRow.
  uint64_t number = 0;        // Unique in the process, and higher for later chunks.
  int64_t row_bytes = 0;      // What the queue's own records take for each cell.
  int64_t weight = 0;         // About its bytes, of any kind of memory.
  MetadataCharge charge;

  int64_t live_rows = 0;
  int64_t live_weight = 0;
};

// Where a row stands with one consumer.
struct Progress {
  enum Stage : uint8_t { kPending, kLeased, kFailed, kDone };

  Stage stage = kPending;
  int32_t deliveries = 0;
};

struct QueueRow {
  struct Cell {
    LogChunk* chunk;
    uint32_t row;  // In the chunk.
    uint32_t column;
  };

  // Null if it does not have the column.
  const Cell* Find(size_t column) const;
  bool HasAny(absl::Span<const size_t> columns) const;
  Datum DatumIn(std::optional<size_t> column) const;

  std::vector<Cell> cells;                    // By rising column.
  absl::InlinedVector<Progress, 2> progress;  // For each consumer.
  absl::Time written_at;
};

// Whether a column may have this key.
absl::Status CheckColumnKey(const NestedKey& key);

// New cells for one column, which exists unless its number is the next free one.
struct ColumnWrite {
  size_t column = 0;
  NestedKey key;
  Value model;  // If it is not none, the column's form from now on.
  std::vector<std::shared_ptr<LogChunk>> chunks;  // Of two cells for one row, the later wins.
};

// The rows of a queue: a log of chunks for each column, and a directory that says which row has
// which cell. It knows nothing of consumers or takes.
//
// Writing a column adds a chunk and touches no other column. A chunk goes with its last live cell.
// Column 0 is the key's, which every row has. All chunks of a column have its model's form.
//
// The const methods may run on many threads, and throw what libtorch throws. The others cannot
// fail.
class RowStore {
 public:
  struct Column {
    NestedKey key;
    Value model;  // A leaf without rows.
    absl::btree_map<uint64_t, std::shared_ptr<LogChunk>> chunks;
    int64_t live_rows = 0;
    int64_t held_bytes = 0;  // In its chunks' values, alive or not.
  };

  // What to gather. It holds the chunks, so the store may change meanwhile.
  class Gather {
   public:
    absl::StatusOr<TensorDict> Run() const;

   private:
    friend class RowStore;
    struct Part {
      NestedKey key;
      Value model;
      std::vector<std::shared_ptr<const LogChunk>> chunks;
      std::vector<RowRun> runs;
    };
    // A nested tensordict whose rows differ in their columns.
    struct Stack {
      NestedKey key;
      std::vector<std::vector<Part>> members;  // Each part has one row.
    };
    absl::StatusOr<TensorDict> Join(const Stack& stack) const;
    static absl::StatusOr<Value> Join(const Part& part, bool may_share);

    c10::Device device_ = c10::kCPU;
    int64_t row_count_ = 0;
    std::vector<Part> parts_;
    std::vector<Stack> stacks_;
  };

  // `row_bytes` is what the owner's records take for each row, to be counted with the key's cell.
  RowStore(c10::Device device, int64_t row_bytes) : device_(device), row_bytes_(row_bytes) {}

  c10::Device device() const { return device_; }
  const absl::btree_map<RowId, QueueRow>& rows() const { return rows_; }
  const std::vector<Column>& columns() const { return columns_; }
  RowId next_id() const { return next_id_; }
  // Changes whenever a column is added or takes another form.
  uint64_t schema_version() const { return schema_version_; }

  // kNoRow or null if there is none.
  RowId IdOf(const Datum& key) const;
  QueueRow* Find(RowId id);

  std::optional<size_t> NumberOf(const NestedKey& key) const;
  // The column with this key, or those under it.
  std::vector<size_t> NumbersUnder(const NestedKey& key) const;

  // Checks the new cells against their columns and makes their chunks. `owners` has the row for
  // each incoming one. The first columns that are ever written must start with the key's.
  absl::StatusOr<std::vector<ColumnWrite>> Prepare(absl::Span<const IncomingColumn* const> incoming,
                                                   absl::Span<const RowId> owners) const;

  // Copies the live cells out of chunks that are mostly dead, if those waste much. It copies a
  // bounded amount, so call it again until it gives nothing.
  absl::StatusOr<std::vector<ColumnWrite>> PrepareCompaction() const;

  // The key's column and then, of those at or under `select` or of all, each that every row has.
  // A selected tensordict in which the rows have different columns becomes a lazy stack.
  Gather PlanGather(absl::Span<const RowId> ids,
                    const std::optional<std::vector<NestedKey>>& select) const;

  absl::StatusOr<std::shared_ptr<LogChunk>> MakeChunk(size_t column, Cells cells,
                                                      std::vector<RowId> owners) const;

  // The positions in `chunk` of the cells that rows still have.
  std::vector<int64_t> LiveRowsOf(size_t column, const LogChunk& chunk) const;

  // The caller then sets its key, and writes that cell.
  QueueRow& AddRow(RowId id);
  void SkipIdsBelow(RowId id) { next_id_ = id; }
  void SetKey(RowId id, const Datum& key) { ids_.emplace(key, id); }
  absl::Status CheckNewColumn(const NestedKey& key, size_t number) const;
  // Makes the columns exist, in their new forms. It comes before Write.
  void Declare(absl::Span<const ColumnWrite> writes);
  void Write(absl::Span<const ColumnWrite> writes);
  void Remove(RowId id);

 private:
  // In row_store.cc.
  void Release(const QueueRow::Cell& cell);
  Gather::Part PlanColumn(size_t column, absl::Span<const RowId> ids) const;

  // In row_store_writes.cc.
  absl::StatusOr<Value> Fit(const IncomingColumn& incoming, ColumnWrite& write) const;
  absl::StatusOr<std::shared_ptr<LogChunk>> CopyCells(size_t column, std::vector<RowId> ids) const;

  c10::Device device_;
  int64_t row_bytes_;
  absl::btree_map<RowId, QueueRow> rows_;
  absl::flat_hash_map<Datum, RowId> ids_;  // By key.
  RowId next_id_ = 0;
  std::vector<Column> columns_;
  absl::btree_map<NestedKey, size_t> column_numbers_;
  uint64_t schema_version_ = 0;

  int64_t held_weight_ = 0;
  int64_t live_weight_ = 0;
  absl::btree_map<uint64_t, size_t> sparse_chunks_;  // Those under half alive, with their columns.
};

}  // namespace tdserve
