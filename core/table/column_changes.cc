// Adding, dropping and overwriting the rows of a Column.

#include <algorithm>

#include "core/model/lookup.h"
#include "core/model/rows.h"
#include "core/table/column.h"

namespace tdserve {
namespace {

// A block that is closed with more spare room than this share of its rows is rewritten without.
constexpr int64_t kRowsPerSpare = 20;

// A sweep goes once round a column in the time that this share of it is overwritten. That bounds
// what patches hold, and makes each written byte pay for copying that many.
constexpr double kSweepsPerColumn = 8;
// A write counts as at least this many rows, for the headers that it keeps.
constexpr int64_t kMinRowsPerWrite = 16;

}  // namespace

// A shared value is copied to each of its rows.
absl::StatusOr<Value> Column::Unshared(const Value& more) const {
  if (more.kind() != Kind::kNonTensorData) return more;
  return JoinEntries({&model_, &more}, {{1, 0, RowCount(more)}});
}

// Its blocks then hold the shared value, so this costs nothing for each row.
absl::Status Column::StopBeingUniform() {
  if (!IsUniform()) return absl::OkStatus();
  TD_ASSIGN_OR_RETURN(const Value rows, Join());
  TD_ASSIGN_OR_RETURN(model_, NonTensor::Stack({}, ShapeOf(model_)));
  end_ = begin_;
  return AddChunks(rows);
}

void Column::NoteMembers(const Value& more) {
  const auto* stack = more.get_if<TensorDict>();
  if (stack == nullptr || !members_are_alike_) return;
  members_are_alike_ = MembersAreAlike(*stack);
  if (size() == 0 || !members_are_alike_) return;
  const auto [chunk, row] = Locate(end_ - 1);
  members_are_alike_ = MembersAreAlike(
      Restack(*stack, {chunk->rows.get<TensorDict>().members()[row], stack->members().front()}, 0));
}

absl::Status Column::AddChunks(const Value& more) {
  if (RowCount(more) == 0) return absl::OkStatus();
  TD_ASSIGN_OR_RETURN(const Value plain, AsPlain(more, model_));
  std::vector<std::shared_ptr<const Chunk>> chunks;
  const absl::Status split = AsWrite([&]() -> absl::Status {
    TD_ASSIGN_OR_RETURN(std::vector<Value> blocks, SplitIntoBlocks(plain));
    for (Value& rows : blocks) chunks.push_back(std::make_shared<Chunk>(std::move(rows)));
    return absl::OkStatus();
  });
  // A full store must still be drained, so without memory for small blocks there is one large one.
  if (!split.ok() && !absl::IsResourceExhausted(split)) return split;
  if (!split.ok()) chunks = {std::make_shared<Chunk>(plain)};

  if (Slab* slab = chunks.front()->slab; slab != nullptr && chunks.size() > 1) {
    const std::shared_ptr<Slab> home = home_.lock();
    if (home == nullptr || home->bytes() < slab->bytes()) home_ = slab->weak_from_this();
  }
  for (std::shared_ptr<const Chunk>& chunk : chunks) {
    const int64_t count = RowCount(chunk->rows);
    const int64_t weight = WeightOfRows(chunk->rows, 0, count);
    AddBlock({.first = end_, .count = count, .weight = weight, .chunk = std::move(chunk)});
    end_ += count;
  }
  last_is_open_ = false;
  return absl::OkStatus();
}

absl::StatusOr<Column> Column::Of(const Value& rows) {
  TD_ASSIGN_OR_RETURN(Value model, WithoutRows(rows));
  Column column(std::move(model));
  TD_RETURN_IF_ERROR(column.Adopt(rows));
  return column;
}

absl::Status Column::Adopt(const Value& more) {
  if (RowCount(more) == 0) return absl::OkStatus();
  if (IsOneSharedValue(model_, more)) {
    end_ += RowCount(more);
    return absl::OkStatus();
  }
  TD_RETURN_IF_ERROR(StopBeingUniform());
  NoteMembers(more);
  return AddChunks(more);
}

// Ends the column with an open block that has room for `more`, unless those rows would fill a block
// by themselves or there is no memory. Spare room is only for speed, so it is never the reason why
// rows are refused.
absl::StatusOr<bool> Column::OpenBlock(const Value& more, int64_t weight, int64_t planned_rows) {
  const int64_t count = RowCount(more);
  const Block last = blocks_.empty() ? Block() : blocks_.back();
  const double row_weight =
      static_cast<double>(weight + last.weight) / static_cast<double>(count + last.count);
  const auto rows_that_fit = static_cast<int64_t>(kMaxBlockBytes / std::max(row_weight, 1.0));
  int64_t capacity = std::min({planned_rows, kMaxBlockRows, rows_that_fit});

  // A short last block moves into the new one, or blocks that keep being closed would pile up.
  const int64_t visible = last.end() - std::max(last.first, begin_);
  const bool absorbs = last.count > 0 && last.chunk->rows.kind() == model_.kind() &&
                       visible + count <= capacity / 2 &&
                       last.weight + weight <= kMaxBlockBytes / 2;
  Value kept;
  if (absorbs) {
    absl::StatusOr<Value> joined = Slice(size() - visible, visible).Join();
    if (joined.ok()) kept = *std::move(joined);
  }
  const int64_t kept_rows = kept.is_none() ? 0 : visible;
  const int64_t kept_weight = kept.is_none() ? 0 : WeightOfRows(kept, 0, kept_rows);
  const std::shared_ptr<Slab> home = home_.lock();
  if (kept.is_none() && last.count > 0 && SpareOfLastBlock() > last.weight / kRowsPerSpare)
    Rewrite(blocks_.size() - 1, home.get()).IgnoreError();

  for (; weight <= kMaxBlockBytes / 2 && capacity >= kept_rows + (2 * count); capacity /= 2) {
    // Appends of one size then fill it exactly.
    const int64_t later_rows = (((capacity - kept_rows) / count) - 1) * count;
    const auto later_weight = static_cast<int64_t>(row_weight * static_cast<double>(later_rows));
    absl::StatusOr<Value> room = CatchErrors([&] {
      return MakeRoom(model_, kept_rows + count + later_rows, kept_weight + weight + later_weight,
                      home.get());
    });
    if (absl::IsResourceExhausted(room.status())) continue;
    TD_RETURN_IF_ERROR(room.status());
    // A jagged tensor whose values have no bytes cannot be sized by its weight.
    if (!kept.is_none() && !HasRoom(*room, 0, kept)) break;
    if (!kept.is_none()) Fill(*room, 0, kept);
    if (!HasRoom(*room, kept_rows, more)) break;
    Block block{.first = end_ - kept_rows,
                .count = kept_rows,
                .weight = kept_weight,
                .chunk = std::make_shared<Chunk>(*std::move(room))};
    if (kept.is_none()) {
      AddBlock(std::move(block));
    } else {
      if (blocks_.size() == 1) dropped_weight_ = 0;
      SetBlock(blocks_.size() - 1, std::move(block));
    }
    return true;
  }
  return false;
}

absl::Status Column::Append(const Value& rows, int64_t planned_rows) {
  const int64_t count = RowCount(rows);
  if (count == 0 || IsOneSharedValue(model_, rows)) return Adopt(rows);
  TD_RETURN_IF_ERROR(StopBeingUniform());
  TD_ASSIGN_OR_RETURN(const Value more, Unshared(rows));
  NoteMembers(more);
  const int64_t weight = WeightOfRows(more, 0, count);
  // Its rows do not bound a block of strings or members, so its weight is checked too.
  if (!last_is_open_ || !HasRoom(blocks_.back().chunk->rows, blocks_.back().count, more) ||
      blocks_.back().weight + weight > kMaxBlockBytes) {
    TD_ASSIGN_OR_RETURN(last_is_open_, OpenBlock(more, weight, planned_rows));
  }
  if (!last_is_open_) {
    const auto own = SharesItsStorage(more) ? JoinEntries({&more}, {{0, 0, count}}) : more;
    return AddChunks(own.value_or(more));
  }
  Block last = blocks_.back();
  Fill(last.chunk->rows, last.count, more);
  last.count += count;
  last.weight += weight;
  SetBlock(blocks_.size() - 1, std::move(last));
  end_ += count;
  return absl::OkStatus();
}

void Column::DropFront(int64_t count) {
  const int64_t new_begin = begin_ + count;
  while (!blocks_.empty() && blocks_.front().end() <= new_begin) {
    weight_ -= blocks_.front().weight;
    slabs_may_have_gaps_ |= blocks_.front().chunk->slab != nullptr;
    dropped_weight_ = 0;
    blocks_.PopFront();
  }
  if (blocks_.empty()) {
    last_is_open_ = false;
    members_are_alike_ = true;
  } else if (const Block& first = blocks_.front();
             first.chunk->rows.kind() != Kind::kNonTensorData) {
    dropped_weight_ += WeightOfRows(first.chunk->rows, std::max(begin_, first.first) - first.first,
                                    new_begin - first.first);
  }
  begin_ = new_begin;
}

absl::Status Column::Overwrite(absl::Span<const RowMove> moves, const Value& rows,
                               int64_t write_weight) {
  if (moves.empty() || IsOneSharedValue(model_, rows)) return absl::OkStatus();
  TD_RETURN_IF_ERROR(StopBeingUniform());
  if (has_shared_blocks_) {
    // Sweeps and checkpoints would copy the value to each row anyway, where nobody could refuse it.
    TD_ASSIGN_OR_RETURN(const Value all, Copy(nullptr));
    *this = Column(model_);
    TD_RETURN_IF_ERROR(Adopt(all));
  }
  TD_ASSIGN_OR_RETURN(const Value values, Unshared(rows));
  const int64_t value_rows = RowCount(values);
  const auto stays_put = [](const RowMove& move) { return move.from == move.to; };
  if (value_rows == size() && std::ssize(moves) == size() &&
      std::ranges::all_of(moves, stays_put)) {
    *this = Column(model_);
    return Adopt(values);
  }

  TD_ASSIGN_OR_RETURN(Value plain, AsPlain(values, model_));
  const auto chunk = std::make_shared<const Chunk>(std::move(plain));
  for (const auto* next = moves.begin(); next != moves.end();) {
    const int64_t index = BlockAt(begin_ + next->to);
    Block block = blocks_[index];
    const absl::Span<const Patch> old = block.patches != nullptr
                                            ? absl::MakeConstSpan(block.patches->list)
                                            : absl::Span<const Patch>();
    const auto* const stop =
        std::ranges::lower_bound(next, moves.end(), block.end() - begin_, {}, &RowMove::to);
    auto patches = std::make_shared<Patches>();
    patches->charge.Add(static_cast<int64_t>((old.size() + (stop - next)) * sizeof(Patch)));
    patches->list.reserve(old.size() + (stop - next));
    const auto* earlier = old.begin();
    for (; next != stop; ++next) {
      const int64_t position = begin_ + next->to;
      for (; earlier != old.end() && earlier->position <= position; ++earlier) {
        if (earlier->position < position) patches->list.push_back(*earlier);
      }
      patches->list.push_back({position, next->from, chunk});
    }
    patches->list.insert(patches->list.end(), earlier, old.end());
    block.patches = std::move(patches);
    SetBlock(index, std::move(block));
  }

  // When memory is short the sweep goes faster, so that the patches of all the columns together
  // never take more than half of the room that is left.
  const c10::Device device = IsTensor(model_.kind()) ? DataOf(model_).device() : at::kCPU;
  const auto share = [](int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1));
  };
  const double sweeps =
      std::max({kSweepsPerColumn * share(WeightOfRows(values, 0, value_rows), LiveWeight()),
                kSweepsPerColumn * share(std::max(value_rows, kMinRowsPerWrite), size()),
                2 * share(write_weight, RoomForWrites(device))});
  const auto blocks = static_cast<double>(blocks_.size());
  blocks_to_sweep_ = std::min(blocks_to_sweep_ + (sweeps * blocks), blocks);
  return absl::OkStatus();
}

}  // namespace tdserve
