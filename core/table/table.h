#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/functional/function_ref.h>

#include "core/model/join.h"
#include "core/ops/view.h"

namespace tdserve {

// A tensordict that rows can be added to and taken from cheaply: what a server keeps under a name.
//
// It starts as one TensorDict, and once appended to is a bounded list of blocks of rows. Copies
// share the blocks. The last block has room past its end, which no copy can see and which Append
// fills, so of all copies of a table only one may ever be changed; Share() gives one that may be
// changed independently. Any number may be read from many threads. A call that fails changes
// nothing that can be seen.
//
// Each row has an id. Ids count up, and stay with their rows as older ones are dropped.
class Table {
 public:
  struct Sampling {
    int64_t count = 0;
    bool replacement = true;
    uint64_t seed = 0;
  };
  struct Sampled {
    TensorDict rows;
    std::vector<int64_t> ids;  // Empty unless first_id() is set.
  };
  // Gets a block and the same rows of the operand, and returns that block of each outcome.
  using BlockOperation =
      absl::FunctionRef<absl::StatusOr<std::vector<TensorDict>>(TensorDict, const TensorDict&)>;

  // Rows `begin` up to `end` of `td`. Those before have been dropped; those after, which only an
  // open last block has, hold nothing valid yet.
  struct Block {
    static uint64_t NewStamp();
    int64_t rows() const { return end - begin; }
    absl::StatusOr<TensorDict> Visible() const;

    TensorDict td;
    int64_t begin = 0;
    int64_t end = 0;
    // Blocks with equal stamps agree in every row that both have.
    uint64_t stamp = NewStamp();
  };

  Table() : Table(TensorDict()) {}
  explicit Table(TensorDict td);
  // At least one block. They must have the same keys and forms, and each must end with its `td`.
  Table(std::vector<Block> blocks, int64_t first_id, std::optional<int64_t> max_rows)
      : blocks_(std::move(blocks)), first_id_(first_id), max_rows_(max_rows) {}

  // 0 without a batch dimension, or if the members of a lazy stack differ in it.
  int64_t rows() const;

  // Unset for a view that picked rows.
  std::optional<int64_t> first_id() const { return first_id_; }
  void set_first_id(int64_t id) { first_id_ = id; }

  std::optional<int64_t> max_rows() const { return max_rows_; }
  std::optional<c10::Device> device() const { return blocks_.front().td.device(); }
  const std::vector<Block>& blocks() const { return blocks_; }

  // kIncompatible, saying that it cannot `verb` it, unless it has a number of rows.
  absl::Status CheckHasRows(std::string_view verb) const;

  // Reading; in table.cc.

  // The same rows and ids in the same storage, without a bound.
  absl::StatusOr<Table> Share() const;

  // As ApplyView.
  absl::StatusOr<Table> View(absl::Span<const ViewStep> steps, const Demand& demand) const;

  // As one TensorDict, copying the leaves in demand if there are several blocks. For `pieces`, see
  // JoinOptions.
  absl::StatusOr<TensorDict> Join(const Demand& demand, Pieces* pieces = nullptr) const;

  // With the right kind, batch size, names and device, and perhaps no entries.
  absl::StatusOr<TensorDict> Header() const;

  // With the right keys and kinds, and perhaps no rows.
  absl::StatusOr<TensorDict> Outline() const;

  absl::StatusOr<std::vector<EntryInfo>> Describe() const;
  int64_t TensorBytes() const;
  // With those of dropped rows that it still holds. Takes time for each value.
  int64_t NonTensorBytes() const;
  absl::StatusOr<Grouped> GroupBy(const NestedKey& key) const;

  // Calls `visit` with the storage of each tensor, perhaps more than once.
  void VisitStorages(absl::FunctionRef<void(const c10::Storage&)> visit) const;

  // Uniformly, from the view that `steps` make. A seed picks the same rows everywhere, and the cost
  // follows the count.
  absl::StatusOr<Sampled> Sample(const Sampling& sampling,
                                 absl::Span<const ViewStep> steps = {}) const;

  // Runs an operation on keys block by block. `operand`, if any, has as many rows as this. The
  // outcomes keep the ids.
  absl::StatusOr<std::vector<Table>> Map(BlockOperation operation,
                                         const Table* operand = nullptr) const;

  // Changing; in table_append.cc and table_write.cc.

  // As Map, and this becomes the last outcome, which is not returned.
  absl::StatusOr<std::vector<Table>> MapInPlace(BlockOperation operation,
                                                const Table* operand = nullptr);

  // Adds rows, whose storage it may keep, and then drops the oldest down to the bound, which stays
  // until another is given. kIncompatible, naming the key, unless they have the stored keys,
  // dtypes and trailing shapes. The amortised cost does not depend on rows().
  absl::Status Append(const TensorDict& more, std::optional<int64_t> max_rows);

  // Removes and returns the first `count` rows, which must exist.
  absl::StatusOr<Table> TakeFront(int64_t count);

  // Overwrites, in these rows, the entries that `values` has. It writes in place where nothing else
  // holds the storage, so nobody may copy this table meanwhile; elsewhere it copies the leaf's
  // block.
  absl::Status SetRows(const RowIndex& index, const TensorDict& values);

  // Likewise by id. Returns the number of ids whose rows have been dropped.
  absl::StatusOr<int64_t> UpdateRows(absl::Span<const int64_t> ids, const TensorDict& values);

 private:
  // Row `from` of the new values goes to row `to` of the table.
  struct RowMove {
    int64_t from;
    int64_t to;
  };

  bool IsPlain() const;
  bool HasLazyStacks() const { return HasLazyStack(blocks_.front().td); }
  int64_t LiveWeight() const;
  std::vector<TensorDict> Sources() const;
  std::vector<RowRun> RunsOf(c10::IntArrayRef rows) const;
  Table Sliced(int64_t start, int64_t count) const;
  absl::StatusOr<TensorDict> JoinWith(const JoinOptions& options) const;
  absl::StatusOr<TensorDict> Gather(Rows& rows, const LeafFilter& wanted) const;
  absl::StatusOr<Table> PickRows(const RowIndex& index, const LeafFilter& wanted) const;

  void CheckInvariants() const;
  absl::Status StartBlock(const TensorDict& more, int64_t bytes);
  absl::Status AddRows(const TensorDict& more);
  absl::Status CloseLastBlock();
  absl::Status Compact(size_t first_block, size_t count);
  absl::Status DropFront(int64_t count);
  absl::Status CompactBlocks();
  absl::Status WriteRows(std::vector<RowMove> moves, int64_t value_rows, const TensorDict& values);

  std::vector<Block> blocks_;  // At least one; an empty one only if it is alone.
  bool last_is_open_ = false;
  // How much more the open block may be given. Its rows do not bound that, since a string or a
  // member of a lazy stack can have any size, and it holds them all until its last row is dropped.
  int64_t open_bytes_left_ = 0;
  std::optional<int64_t> first_id_ = 0;
  std::optional<int64_t> max_rows_;
};

}  // namespace tdserve
