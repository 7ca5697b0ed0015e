#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <absl/functional/function_ref.h>

#include "core/base/shared_list.h"
#include "core/device/gather.h"
#include "core/model/join.h"
#include "core/table/chunk.h"

namespace tdserve {

// The blocks that one step of compaction replaces are freed only when the caller drops its earlier
// copy, so a step stops once it has copied this much.
inline constexpr int64_t kMaxCompactedBytes = 4 * kMaxBlockBytes;

// Row `from` of some new values goes to row `to`.
struct RowMove {
  int64_t from;
  int64_t to;
};

// The rows of one entry of a Table, as a list of blocks that copies of the column share.
//
// A block is a stretch of the column's rows, and its chunk is the entry that holds them. The weight
// of rows is about the bytes that they take, of any kind of memory.
//
// No change touches bytes that any copy can see, and each costs what it changes:
//  - Append fills the room past the end of the last block, or starts a new block.
//  - DropFront forgets whole blocks, and hides rows of the first one.
//  - Overwrite copies nothing. It keeps the new values, and notes in each block which of its rows
//    now lie there. Those notes are patches.
// That leaves memory that no row uses, which Compact gets back by rewriting blocks.
//
// Copies share the room in the last block, so only one of them may be appended to; see
// CloseLastBlock. Any number may be read from many threads. After a failed change the column must
// be dropped; its earlier copies are unharmed. Methods throw what libtorch throws.
class Column {
 public:
  // A column without rows, for rows like those of `model`, which has none.
  explicit Column(Value model) : model_(std::move(model)) {}

  // These rows, whose storage it keeps.
  static absl::StatusOr<Column> Of(const Value& rows);

  // `rows` rows that all have the one value of `shared`.
  static Column Uniform(const NonTensor& shared, int64_t rows);

  // Its kind, dtype and trailing shape. One shared value, for as long as every row was given that.
  const Value& model() const { return model_; }
  int64_t size() const { return end_ - begin_; }
  int64_t block_count() const { return blocks_.size(); }

  // For a lazy stack, as MembersAreAlike. It may say no although they are.
  bool members_are_alike() const { return members_are_alike_; }

  // Whether some rows still share one non-tensor value. A stretch of those is read as that value.
  bool has_shared_rows() const { return IsUniform() || has_shared_blocks_; }

  // Reading; in column.cc. What is not `wanted` gets the right shape but arbitrary values.

  // It has neither room for appends nor the right to sweep.
  Column Slice(int64_t start, int64_t count) const;

  // All rows, which are copied if they do not lie together. For `pieces`, see JoinOptions.
  absl::StatusOr<Value> Join(bool wanted = true, Pieces* pieces = nullptr) const;

  // Copies of `rows`, of which there is at least one. They are complete once `gather` is flushed.
  absl::StatusOr<Value> Gather(c10::IntArrayRef rows, bool wanted, RowGather& gather) const;

  // Takes time for each patch and each string.
  int64_t Weigh() const;

  // Calls `visit(chunk, begin, end)` for the rows in order.
  void ForEachRun(absl::FunctionRef<void(const Value&, int64_t, int64_t)> visit) const;

  // Likewise for all rows that it holds, with the dropped and the overwritten ones, in any order.
  void ForEachHeld(absl::FunctionRef<void(const Value&, int64_t, int64_t)> visit) const;

  // Changing; in column_changes.cc. New rows must be like the model.

  // Adds rows and keeps their storage.
  absl::Status Adopt(const Value& more);

  // Adds rows. If they are few it copies them into the last block; a new one gets room for about
  // `planned_rows`.
  absl::Status Append(const Value& rows, int64_t planned_rows);

  // Lets this copy be appended to, whatever is appended to the others.
  void CloseLastBlock() { last_is_open_ = false; }

  void DropFront(int64_t count);

  // `moves` rise in `to`. It keeps `rows`. Unless it stays uniform, no rows share a value
  // afterwards. `write_weight` is that of the new values of all columns that are written with it.
  absl::Status Overwrite(absl::Span<const RowMove> moves, const Value& rows, int64_t write_weight);

  // Reclaiming memory; in column_compaction.cc.

  // Rewrites some blocks, if patches are due to go or if dropped rows, spare room or gaps in slabs
  // each take more than `max_waste_share` of the rows' memory and more than `min_waste_bytes`.
  // Returns whether it did. The rows stay the same, and so does the column if memory is short.
  bool Compact(double max_waste_share, int64_t min_waste_bytes);

  // Rewrites the last block without its room for appends, unless memory is short.
  void FreeSpareRoom();

  // Whether Compact may have anything to do. Constant time.
  bool MayNeedCompacting(double max_waste_share, int64_t min_waste_bytes) const;

  void CheckInvariants() const;

 private:
  struct Chunk {
    explicit Chunk(Value value);

    Value rows;
    int64_t address = 0;   // Of a tensor's first row.
    Slab* slab = nullptr;  // Of which its data is a part, if any.
    MetadataCharge charge;
  };
  struct Patch {
    int64_t position;
    int64_t row;  // In `chunk`.
    std::shared_ptr<const Chunk> chunk;
  };
  struct Patches {
    std::vector<Patch> list;  // By rising position.
    MetadataCharge charge;
  };
  // The rows at positions `first` up to `end()`: the first ones of `chunk`, but for the patched.
  struct Block {
    int64_t end() const { return first + count; }

    int64_t first = 0;
    int64_t count = 0;
    int64_t weight = 0;  // Of those rows of `chunk`.
    std::shared_ptr<const Chunk> chunk;
    std::shared_ptr<const Patches> patches;  // Null if there are none.
  };
  class Runs;

  // In column.cc.
  bool IsUniform() const { return model_.kind() == Kind::kNonTensorData; }
  int64_t BlockAt(int64_t position) const;
  std::pair<const Chunk*, int64_t> Locate(int64_t position) const;
  void ForEachRunOf(const Block& block,
                    absl::FunctionRef<void(const Value&, int64_t, int64_t)> visit) const;
  absl::StatusOr<Value> Copy(Slab* slab) const;
  void SetBlock(int64_t index, Block block);
  void AddBlock(Block block);
  int64_t LiveWeight() const { return weight_ - dropped_weight_; }

  // In column_compaction.cc.
  absl::StatusOr<Block> CopyAsBlock(int64_t first, int64_t count, Slab* slab) const;
  absl::Status Rewrite(int64_t index, Slab* slab);
  absl::Status RewriteInParts(int64_t index, int64_t most_rows, Slab* slab);
  bool SweepBlock(int64_t index, bool may_wait);
  int64_t SpareOfLastBlock() const;
  int64_t MaxWaste(double share, int64_t min_bytes) const;
  bool Sweep();
  bool FillHome(bool from_other_slabs);
  bool CompactSlabs(int64_t max_waste);

  // In column_changes.cc.
  absl::Status StopBeingUniform();
  absl::StatusOr<Value> Unshared(const Value& more) const;
  void NoteMembers(const Value& more);
  absl::Status AddChunks(const Value& more);
  absl::StatusOr<bool> OpenBlock(const Value& more, int64_t weight, int64_t planned_rows);

  Value model_;
  // A row keeps its position as earlier ones are dropped. The blocks cover `begin_` up to `end_`
  // without gaps, and each has a visible row. A uniform column has no blocks.
  SharedList<Block> blocks_;
  int64_t begin_ = 0;
  int64_t end_ = 0;
  bool last_is_open_ = false;
  bool members_are_alike_ = true;
  bool has_shared_blocks_ = false;

  int64_t weight_ = 0;          // Of all blocks.
  int64_t dropped_weight_ = 0;  // Of the hidden rows of the first.

  // Each overwrite earns the right to pass over some blocks, in a circle, and rewrite those that
  // have patches. So after one round, no values that were written before it are still held.
  double blocks_to_sweep_ = 0;
  int64_t sweep_position_ = 0;

  std::weak_ptr<Slab> home_;  // The largest slab, in which new blocks go if it has room.
  bool slabs_may_have_gaps_ = false;
};

}  // namespace tdserve
