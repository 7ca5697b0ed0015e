// Getting back the memory of a Column's dropped and overwritten rows. Each copy that is made here
// is paid for by a like amount of rows that were dropped or written.

#include <algorithm>

#include <absl/container/flat_hash_map.h>

#include "core/table/column.h"

namespace tdserve {
namespace {

// The blocks that one call replaces are freed only when the caller drops its earlier copy, so one
// call sweeps no more than this.
constexpr int64_t kMaxSweptBytes = 4 * kMaxBlockBytes;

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

// Likewise, as several smaller blocks, for when the only memory left is in a slab's short gaps.
absl::Status Column::RewriteInParts(int64_t index, Slab* slab) {
  const Block old = blocks_[index];
  std::vector<Block> parts;
  int64_t count = old.count;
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

bool Column::Sweep() {
  const std::shared_ptr<Slab> home = home_.lock();
  bool has_rewritten = false;
  int64_t swept_bytes = 0;
  while (blocks_to_sweep_ >= 1 && swept_bytes < kMaxSweptBytes) {
    if (sweep_position_ < begin_ || sweep_position_ >= end_) sweep_position_ = begin_;
    const int64_t index = BlockAt(sweep_position_);
    const int64_t end = blocks_[index].end();
    if (blocks_[index].patches != nullptr) {
      swept_bytes += blocks_[index].weight;
      // What this call has replaced so far may make room for the next one.
      if (!Rewrite(index, home.get()).ok() &&
          (has_rewritten || !RewriteInParts(index, home.get()).ok())) {
        break;
      }
      has_rewritten = true;
    }
    sweep_position_ = end;
    --blocks_to_sweep_;
  }
  return has_rewritten;
}

// Fills the gaps of the home slab with blocks from elsewhere, which takes no new memory. Failing
// that, it moves all blocks out of the slab with the most gaps, which frees it.
bool Column::TidySlabs(int64_t max_waste) {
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

  std::shared_ptr<Slab> home = home_.lock();
  if (!used_bytes.contains(home.get())) home = nullptr;
  bool has_moved = false;
  for (int64_t i = blocks_.size() - (last_is_open_ ? 2 : 1); home != nullptr && i >= 0; --i) {
    const Chunk& chunk = *blocks_[i].chunk;
    if (chunk.slab == home.get() || !home->CanLendAgain(DataBytes(chunk.rows))) continue;
    // Patches of another length, or another name, may have kept it from fitting after all.
    if (!Rewrite(i, home.get()).ok() || blocks_[i].chunk->slab != home.get()) break;
    has_moved = true;
  }
  if (has_moved) return true;

  // Half a move would free nothing, so it happens whole or not at all.
  if (used_bytes[sparsest] > RoomForWrites(DataOf(model_).device())) return false;
  Column moved = *this;
  if (home.get() == sparsest) moved.home_.reset();
  for (int64_t i = 0; i < blocks_.size(); ++i) {
    if (blocks_[i].chunk->slab == sparsest && !moved.Rewrite(i, nullptr).ok()) return false;
  }
  *this = std::move(moved);
  return true;
}

bool Column::MayNeedTidying(double max_waste_share, int64_t min_waste_bytes) const {
  if (blocks_.empty()) return false;
  const int64_t max_waste = MaxWaste(max_waste_share, min_waste_bytes);
  return blocks_to_sweep_ >= 1 || slabs_may_have_gaps_ || dropped_weight_ > max_waste ||
         SpareOfLastBlock() > max_waste;
}

bool Column::Tidy(double max_waste_share, int64_t min_waste_bytes) {
  if (blocks_.empty()) return false;
  if (Sweep()) return true;
  const int64_t max_waste = MaxWaste(max_waste_share, min_waste_bytes);
  const std::shared_ptr<Slab> home = home_.lock();
  if (dropped_weight_ > max_waste && Rewrite(0, home.get()).ok()) return true;
  if (SpareOfLastBlock() > max_waste && Rewrite(blocks_.size() - 1, home.get()).ok()) return true;
  if (!slabs_may_have_gaps_) return false;
  slabs_may_have_gaps_ = TidySlabs(max_waste);
  return slabs_may_have_gaps_;
}

}  // namespace tdserve
