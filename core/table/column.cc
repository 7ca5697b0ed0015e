// Reading a Column.

#include "core/table/column.h"

#include <algorithm>

#include "core/base/check.h"
#include "core/base/shape.h"
#include "core/model/rows.h"

namespace tdserve {
namespace {

// A chunk's record, its place in a list of blocks, and a tensor's header and storage.
constexpr int64_t kChunkHeaderBytes = 512;

}  // namespace

// Collects rows for JoinEntries.
class Column::Runs {
 public:
  explicit Runs(const Value& model) : sources_{&model} {}

  void Add(const Value& chunk, int64_t begin, int64_t end) {
    if (sources_.back() != &chunk) {
      sources_.push_back(&chunk);
    } else if (runs_.back().start + runs_.back().count == begin) {
      runs_.back().count += end - begin;
      return;
    }
    runs_.push_back({sources_.size() - 1, begin, end - begin});
  }

  // With the model as a source, the result is never one shared value.
  absl::StatusOr<Value> Copy(const JoinOptions& options) const {
    return JoinEntries(sources_, runs_, options);
  }

  absl::StatusOr<Value> SliceOrCopy(const JoinOptions& options) const {
    const auto is_like_first = [&](const Value* chunk) {
      return IsOneSharedValue(*chunk, *sources_[1]);
    };
    if (runs_.size() == 1) return SliceEntry(*sources_[1], runs_[0].start, runs_[0].count);
    if (runs_.empty() || !std::all_of(sources_.begin() + 1, sources_.end(), is_like_first))
      return Copy(options);
    int64_t rows = 0;
    for (const RowRun& run : runs_) rows += run.count;
    return SliceEntry(*sources_[1], 0, rows);
  }

 private:
  std::vector<const Value*> sources_;
  std::vector<RowRun> runs_;
};

Column::Chunk::Chunk(Value value) : rows(std::move(value)) {
  charge.Add(kChunkHeaderBytes);
  if (!IsTensor(rows.kind())) return;
  address = AddressOf(DataOf(rows));
  slab = Slab::Behind(DataOf(rows).storage());
}

Column Column::Uniform(const NonTensor& shared, int64_t rows) {
  Column column(NonTensorAccess::Part(shared, 0, WithRows(shared.batch_size(), 0), false));
  column.end_ = rows;
  return column;
}

int64_t Column::BlockAt(int64_t position) const {
  TD_DCHECK(begin_ <= position && position < end_) << "callers check their indices";
  // Blocks are mostly of one size, so this guess or its neighbour is mostly right.
  const auto share = static_cast<double>(position - begin_) / static_cast<double>(size());
  const int64_t last = blocks_.size() - 1;
  int64_t low = 0;
  int64_t high = last;
  int64_t probe = std::min(static_cast<int64_t>(share * static_cast<double>(last + 1)), last);
  for (int tries = 0;; ++tries) {
    const Block& block = blocks_[probe];
    if (block.first <= position && position < block.end()) return probe;
    const bool is_later = position >= block.end();
    (is_later ? low : high) = is_later ? probe + 1 : probe - 1;
    probe = tries > 0 ? low + ((high - low) / 2) : is_later ? low : high;
  }
}

std::pair<const Column::Chunk*, int64_t> Column::Locate(int64_t position) const {
  const Block& block = blocks_[BlockAt(position)];
  if (block.patches != nullptr) {
    const auto patch =
        std::ranges::lower_bound(block.patches->list, position, {}, &Patch::position);
    if (patch != block.patches->list.end() && patch->position == position)
      return {patch->chunk.get(), patch->row};
  }
  return {block.chunk.get(), position - block.first};
}

void Column::ForEachRunOf(const Block& block,
                          absl::FunctionRef<void(const Value&, int64_t, int64_t)> visit) const {
  int64_t next = std::max(block.first, begin_);
  const auto visit_unpatched = [&](int64_t end) {
    if (next < end) visit(block.chunk->rows, next - block.first, end - block.first);
  };
  if (block.patches != nullptr) {
    for (const Patch& patch : block.patches->list) {
      if (patch.position < next || patch.position >= block.end()) continue;
      visit_unpatched(patch.position);
      visit(patch.chunk->rows, patch.row, patch.row + 1);
      next = patch.position + 1;
    }
  }
  visit_unpatched(block.end());
}

void Column::ForEachRun(absl::FunctionRef<void(const Value&, int64_t, int64_t)> visit) const {
  for (int64_t i = 0; i < blocks_.size(); ++i) ForEachRunOf(blocks_[i], visit);
}

int64_t Column::Weigh() const {
  int64_t weight = 0;
  ForEachRun([&](const Value& chunk, int64_t begin, int64_t end) {
    weight += WeightOfRows(chunk, begin, end);
  });
  return weight;
}

void Column::ForEachHeld(absl::FunctionRef<void(const Value&, int64_t, int64_t)> visit) const {
  if (IsUniform()) visit(model_, 0, size());
  for (int64_t i = 0; i < blocks_.size(); ++i) {
    const Block& block = blocks_[i];
    visit(block.chunk->rows, 0, block.count);
    if (block.patches == nullptr) continue;
    for (const Patch& patch : block.patches->list)
      visit(patch.chunk->rows, patch.row, patch.row + 1);
  }
}

absl::StatusOr<Value> Column::Join(bool wanted, Pieces* pieces) const {
  if (IsUniform()) return SliceEntry(model_, 0, size());
  if (!wanted && model_.kind() == Kind::kTensor && size() > 0)
    return Placeholder(DataOf(blocks_.front().chunk->rows), size());
  Runs runs(model_);
  ForEachRun([&](const Value& chunk, int64_t begin, int64_t end) { runs.Add(chunk, begin, end); });
  return runs.SliceOrCopy({.wanted = [wanted](Path) { return wanted; }, .pieces = pieces});
}

absl::StatusOr<Value> Column::Copy(Slab* slab) const {
  Runs runs(model_);
  ForEachRun([&](const Value& chunk, int64_t begin, int64_t end) { runs.Add(chunk, begin, end); });
  return runs.Copy({.slab = slab});
}

absl::StatusOr<Value> Column::Gather(c10::IntArrayRef rows, bool wanted, RowGather& gather) const {
  const int64_t count = std::ssize(rows);
  if (IsUniform()) return SliceEntry(model_, 0, count);
  if (const auto* model = model_.get_if<at::Tensor>()) {
    if (!wanted) return Placeholder(DataOf(blocks_.front().chunk->rows), count);
    TD_ASSIGN_OR_RETURN(at::Tensor gathered, Allocate(WithRows(model->sizes().vec(), count),
                                                      model->scalar_type(), model->device()));
    const int64_t row_bytes = static_cast<int64_t>(gathered.nbytes()) / count;
    std::vector<int64_t> addresses(count);
    std::ranges::transform(rows, addresses.begin(), [&](int64_t row) {
      const auto [chunk, row_in_chunk] = Locate(begin_ + row);
      return chunk->address + (row_in_chunk * row_bytes);
    });
    gather.Add(gathered, addresses);
    return gathered;
  }
  Runs runs(model_);
  for (const int64_t row : rows) {
    const auto [chunk, row_in_chunk] = Locate(begin_ + row);
    runs.Add(chunk->rows, row_in_chunk, row_in_chunk + 1);
  }
  return runs.Copy({.wanted = [wanted](Path) { return wanted; }});
}

// The weights at its ends are estimates, because exact ones would take time for each string.
Column Column::Slice(int64_t start, int64_t count) const {
  Column slice(model_);
  slice.begin_ = begin_ + start;
  slice.end_ = slice.begin_ + count;
  slice.members_are_alike_ = members_are_alike_;
  if (IsUniform() || count == 0) return slice;
  const auto weight_of = [](const Block& block, int64_t rows) {
    return block.weight / block.count * rows;
  };
  for (int64_t i = BlockAt(slice.begin_); i < blocks_.size() && blocks_[i].first < slice.end_;
       ++i) {
    Block block = blocks_[i];
    if (block.end() > slice.end_) {
      block.weight = weight_of(block, slice.end_ - block.first);
      block.count = slice.end_ - block.first;
    }
    slice.AddBlock(std::move(block));
  }
  const Block& first = slice.blocks_.front();
  slice.dropped_weight_ = weight_of(first, slice.begin_ - first.first);
  return slice;
}

void Column::SetBlock(int64_t index, Block block) {
  const Block& old = blocks_[index];
  weight_ += block.weight - old.weight;
  slabs_may_have_gaps_ |=
      old.chunk != block.chunk && (old.chunk->slab != nullptr || !home_.expired());
  blocks_.Set(index, std::move(block));
}

void Column::AddBlock(Block block) {
  weight_ += block.weight;
  slabs_may_have_gaps_ |= block.chunk->slab != nullptr || !home_.expired();
  has_shared_blocks_ |= block.chunk->rows.kind() == Kind::kNonTensorData;
  blocks_.PushBack(std::move(block));
}

void Column::CheckInvariants() const {
  if (!InvariantsAreChecked()) return;
  TD_DCHECK(blocks_.empty() == (IsUniform() || size() == 0)) << "rows lie in blocks";
  int64_t weight = 0;
  for (int64_t i = 0; i < blocks_.size(); ++i) {
    const Block& block = blocks_[i];
    TD_DCHECK(i == 0 ? block.first <= begin_ : block.first == blocks_[i - 1].end())
        << "the blocks leave no gap";
    TD_DCHECK(block.end() > std::max(block.first, begin_)) << "each block has a visible row";
    TD_DCHECK(block.count <= RowCount(block.chunk->rows)) << "a block lies within its chunk";
    weight += block.weight;
  }
  TD_DCHECK(blocks_.empty() || blocks_.back().end() == end_) << "the last block ends the column";
  TD_DCHECK(weight == weight_) << "the column weighs what its blocks do";
}

}  // namespace tdserve
