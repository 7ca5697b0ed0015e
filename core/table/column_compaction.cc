// Getting back the memory of a Column's dropped and overwritten rows. Each copy that is made here
// is paid for by a like amount of rows that were dropped or written.

#include <algorithm>
#include <ranges>

#include <absl/container/flat_hash_map.h>

#include "core/table/column.h"

namespace tdserve {
namespace {

// Memory that is too short for this is not worth a longer list of blocks.
constexpr int64_t kMinPartBytes = kMaxBlockBytes / 16;

int64_t DataBytes(const Value& chunk) { return static_cast<int64_t>(DataOf(chunk).nbytes()); }

}  // namespace

absl::StatusOr<Column::Block> Column::CopyAsBlock(int64_t first, int64_t count, Slab* slab) const {
  Block block{.first = first, .count = count};
  TD_RETURN_IF_ERROR(AsWrite([&]() -> absl::Status {
    TD_ASSIGN_OR_RETURN(Value rows, Slice(first - begin_, count).Copy(slab));
    block.weight = WeightOfRows(rows, 0, count);
    block.chunk = std::make_shared<Chunk>(std::move(rows));
    return absl::OkStatus();
  }));
  return block;
}

// Gives a block a new chunk with exactly its visible rows.
absl::Status Column::Rewrite(int64_t index, Slab* slab) {
  const int64_t first = std::max(blocks_[index].first, begin_);
  TD_ASSIGN_OR_RETURN(Block block, CopyAsBlock(first, blocks_[index].end() - first, slab));
  SetBlock(index, std::move(block));
  if (index == 0) dropped_weight_ = 0;
  if (index == blocks_.size() - 1) last_is_open_ = false;
  return absl::OkStatus();
}

// Likewise, as blocks of at most `most_rows`, or fewer if the only memory left is in short gaps.
absl::Status Column::RewriteInParts(int64_t index, int64_t most_rows, Slab* slab) {
  const Block old = blocks_[index];
  std::vector<Block> parts;
  int64_t count = most_rows;
  for (int64_t first = std::max(old.first, begin_); first < old.end();) {
    absl::StatusOr<Block> part = CopyAsBlock(first, std::min(count, old.end() - first), slab);
    if (part.ok()) {
      first = parts.emplace_back(*std::move(part)).end();
    } else if (count /= 2; count == 0 || old.weight / old.count * count < kMinPartBytes) {
      return part.status();
    }
  }
  const SharedList<Block> all = std::exchange(blocks_, {});
  weight_ = 0;
  for (int64_t i = 0; i < index; ++i) AddBlock(all[i]);
  for (Block& part : parts) AddBlock(std::move(part));
  for (int64_t i = index + 1; i < all.size(); ++i) AddBlock(all[i]);
  if (index == 0) dropped_weight_ = 0;
  if (index == all.size() - 1) last_is_open_ = false;
  return absl::OkStatus();
}

int64_t Column::SpareOfLastBlock() const {
  const Block& last = blocks_.back();
  return SpareWeight(last.chunk->rows, last.count, last.weight);
}

int64_t Column::MaxWaste(double share, int64_t min_bytes) const {
  return std::max(static_cast<int64_t>(share * static_cast<double>(LiveWeight())), min_bytes);
}

// `may_wait` says that a later call will have more memory, so that no small blocks need be made.
bool Column::SweepBlock(int64_t index, bool may_wait) {
  const std::shared_ptr<Slab> home = home_.lock();
  const int64_t first = std::max(blocks_[index].first, begin_);
  const int64_t count = blocks_[index].end() - first;
  // Overwritten rows may be far longer than those that the block was cut for.
  const int64_t parts = Slice(first - begin_, count).Weigh() / kMaxBlockBytes;
  if (count > kMaxBlockRows || (parts > 1 && count > 1)) {
    const int64_t most_rows = std::clamp<int64_t>(count / (parts + 1), 1, kMaxBlockRows);
    return RewriteInParts(index, most_rows, home.get()).ok();
  }
  return Rewrite(index, home.get()).ok() ||
         (!may_wait && RewriteInParts(index, count, home.get()).ok());
}

bool Column::Sweep() {
  bool has_rewritten = false;
  int64_t swept_bytes = 0;
  while (blocks_to_sweep_ >= 1 && swept_bytes < kMaxCompactedBytes) {
    if (sweep_position_ < begin_ || sweep_position_ >= end_) sweep_position_ = begin_;
    const int64_t index = BlockAt(sweep_position_);
    const int64_t end = blocks_[index].end();
    if (blocks_[index].patches != nullptr) {
      swept_bytes += blocks_[index].weight;
      if (!SweepBlock(index, /*may_wait=*/has_rewritten)) break;
      has_rewritten = true;
    }
    sweep_position_ = end;
    --blocks_to_sweep_;
  }
  return has_rewritten;
}

// Moves blocks into the gaps of the home slab, which takes no new memory. A block that is an
// allocation of its own is freed by that; one in another slab only when that slab's last has left.
bool Column::FillHome(bool from_other_slabs) {
  const std::shared_ptr<Slab> home = home_.lock();
  if (home == nullptr || !home->CanLendAgain(1)) return false;
  const auto is_home = [&](int64_t index) { return blocks_[index].chunk->slab == home.get(); };
  // A slab that only others still hold will go with them.
  if (std::ranges::none_of(std::views::iota(int64_t{0}, blocks_.size()), is_home)) return false;
  bool has_moved = false;
  for (int64_t i = blocks_.size() - (last_is_open_ ? 2 : 1); i >= 0; --i) {
    const Chunk& chunk = *blocks_[i].chunk;
    if (is_home(i) || (chunk.slab != nullptr && !from_other_slabs) ||
        !home->CanLendAgain(DataBytes(chunk.rows))) {
      continue;
    }
    // Patches of another length, or another name, may have kept it from fitting after all.
    if (!Rewrite(i, home.get()).ok() || !is_home(i)) break;
    has_moved = true;
  }
  return has_moved;
}

// If the slabs' gaps are too many, fills some, or moves all blocks out of the slab with the most.
bool Column::CompactSlabs(int64_t max_waste) {
  absl::flat_hash_map<const Slab*, int64_t> used_bytes;
  for (int64_t i = 0; i < blocks_.size(); ++i) {
    const Chunk& chunk = *blocks_[i].chunk;
    if (chunk.slab != nullptr) used_bytes[chunk.slab] += DataBytes(chunk.rows);
  }
  int64_t waste = 0;
  const Slab* sparsest = nullptr;
  int64_t most_gap_bytes = 0;
  for (const auto& [slab, used] : used_bytes) {
    waste += slab->bytes() - used;
    if (slab->bytes() - used > most_gap_bytes) {
      sparsest = slab;
      most_gap_bytes = slab->bytes() - used;
    }
  }
  if (waste <= max_waste) return false;
  if (FillHome(/*from_other_slabs=*/true)) return true;

  // Half a move would free nothing, so it happens whole or not at all.
  if (!WouldAllowWrite(used_bytes[sparsest], DataOf(model_).device())) return false;
  Column moved = *this;
  if (home_.lock().get() == sparsest) moved.home_.reset();
  for (int64_t i = 0; i < blocks_.size(); ++i) {
    if (blocks_[i].chunk->slab == sparsest && !moved.Rewrite(i, nullptr).ok()) return false;
  }
  *this = std::move(moved);
  return true;
}

void Column::FreeSpareRoom() {
  if (last_is_open_ && SpareOfLastBlock() > 0)
    Rewrite(blocks_.size() - 1, home_.lock().get()).IgnoreError();
}

bool Column::MayNeedCompacting(double max_waste_share, int64_t min_waste_bytes) const {
  if (blocks_.empty()) return false;
  const int64_t max_waste = MaxWaste(max_waste_share, min_waste_bytes);
  return blocks_to_sweep_ >= 1 || slabs_may_have_gaps_ || dropped_weight_ > max_waste ||
         SpareOfLastBlock() > max_waste;
}

bool Column::Compact(double max_waste_share, int64_t min_waste_bytes) {
  if (blocks_.empty()) return false;
  if (Sweep()) return true;
  if (slabs_may_have_gaps_ && FillHome(/*from_other_slabs=*/false)) return true;
  const int64_t max_waste = MaxWaste(max_waste_share, min_waste_bytes);
  const std::shared_ptr<Slab> home = home_.lock();
  if (dropped_weight_ > max_waste && Rewrite(0, home.get()).ok()) return true;
  if (SpareOfLastBlock() > max_waste && Rewrite(blocks_.size() - 1, home.get()).ok()) return true;
  if (!slabs_may_have_gaps_) return false;
  slabs_may_have_gaps_ = CompactSlabs(max_waste);
  return slabs_may_have_gaps_;
}

}  // namespace tdserve
