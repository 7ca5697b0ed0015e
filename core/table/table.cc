// Reading a Table.

#include "core/table/table.h"

#include <algorithm>
#include <atomic>
#include <random>

#include "core/base/check.h"
#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/ops/get.h"
#include "core/ops/group_by.h"
#include "core/table/block.h"

namespace tdserve {
namespace {

// The standard fixes this engine's output, but not that of its distributions.
int64_t UniformBelow(int64_t bound, std::mt19937_64& random) {
  const auto range = static_cast<uint64_t>(bound);
  const uint64_t biased = -range % range;
  uint64_t drawn = random();
  while (drawn < biased) drawn = random();
  return static_cast<int64_t>(drawn % range);
}

void Draw(const Table::Sampling& sampling, int64_t rows, int64_t* picks) {
  std::mt19937_64 random(sampling.seed);
  // The first steps of a Fisher-Yates shuffle, remembering only the places that it disturbed.
  absl::flat_hash_map<int64_t, int64_t> moved;
  const auto at = [&](int64_t place) {
    const auto found = moved.find(place);
    return found == moved.end() ? place : found->second;
  };
  for (int64_t i = 0; i < sampling.count; ++i) {
    if (sampling.replacement) {
      picks[i] = UniformBelow(rows, random);
      continue;
    }
    const int64_t place = i + UniformBelow(rows - i, random);
    picks[i] = at(place);
    moved.insert_or_assign(place, at(i));
  }
}

// Of a lazy stack by row, only the members from `begin` up to `end` count.
void VisitStoragesOf(const TensorDict& td, size_t begin, size_t end,
                     absl::FunctionRef<void(const c10::Storage&)> visit) {
  const auto members = td.is_lazy_stack() && td.stack_dim() == 0
                           ? td.members().subspan(begin, end - begin)
                           : td.members();
  for (const TensorDict& member : members) VisitStoragesOf(member, 0, SIZE_MAX, visit);
  for (const auto& [name, value] : EntriesOf(td).items()) {
    if (IsTensor(value.kind())) visit(DataOf(value).storage());
    if (const auto* jagged = value.get_if<JaggedTensor>()) visit(jagged->offsets().storage());
    if (const auto* nested = value.get_if<TensorDict>())
      VisitStoragesOf(*nested, begin, end, visit);
  }
}

}  // namespace

uint64_t Table::Block::NewStamp() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

absl::StatusOr<TensorDict> Table::Block::Visible() const {
  if (begin == 0 && end == RowCount(td)) return td;
  // Unlike a slice of no members, this keeps a lazy stack lazy.
  if (rows() == 0) return JoinRows({td}, {});
  Rows range(Rows::Range{begin, rows(), 1});
  return TakeRows(td, range);
}

Table::Table(TensorDict td) {
  td.Unlock();
  const int64_t rows = RowCount(td);
  blocks_.push_back({std::move(td), 0, rows});
}

int64_t Table::rows() const {
  int64_t rows = 0;
  for (const Block& block : blocks_) rows += block.rows();
  return rows;
}

bool Table::IsPlain() const {
  return blocks_.size() == 1 && blocks_[0].begin == 0 && blocks_[0].end == RowCount(blocks_[0].td);
}

absl::Status Table::CheckHasRows(std::string_view verb) const {
  const Shape& batch_size = blocks_.front().td.batch_size();
  if (!batch_size.empty() && batch_size[0] != kRagged) return absl::OkStatus();
  return Error(Reason::kIncompatible, "cannot ", verb, " a tensordict ",
               batch_size.empty() ? "without a batch dimension"
                                  : "whose members differ in their number of rows");
}

std::vector<TensorDict> Table::Sources() const {
  std::vector<TensorDict> sources;
  sources.reserve(blocks_.size());
  for (const Block& block : blocks_) sources.push_back(block.td);
  return sources;
}

std::vector<RowRun> Table::RunsOf(c10::IntArrayRef rows) const {
  std::vector<int64_t> starts = {0};
  for (const Block& block : blocks_) starts.push_back(starts.back() + block.rows());
  std::vector<RowRun> runs;
  runs.reserve(rows.size());
  for (const int64_t row : rows) {
    const size_t block = std::ranges::upper_bound(starts, row) - starts.begin() - 1;
    runs.push_back({block, blocks_[block].begin + row - starts[block], 1});
  }
  return runs;
}

Table Table::Sliced(int64_t start, int64_t count) const {
  Table slice = *this;
  slice.blocks_.clear();
  if (first_id_) slice.first_id_ = *first_id_ + start;
  for (const Block& block : blocks_) {
    const int64_t begin = std::clamp(block.begin + start, block.begin, block.end);
    const int64_t end = std::clamp(block.begin + start + count, block.begin, block.end);
    if (begin < end) slice.blocks_.push_back({block.td, begin, end, block.stamp});
    start -= block.rows();
  }
  if (slice.blocks_.empty())
    slice.blocks_.push_back({blocks_.back().td, blocks_.back().end, blocks_.back().end});
  return slice;
}

absl::Status Table::Compact(size_t first_block, size_t count) {
  std::vector<RowRun> runs;
  for (size_t i = first_block; i < first_block + count; ++i)
    runs.push_back({i, blocks_[i].begin, blocks_[i].rows()});
  TD_ASSIGN_OR_RETURN(TensorDict joined, JoinRows(Sources(), runs));
  if (first_block + count == blocks_.size()) last_is_open_ = false;
  const auto first = blocks_.begin() + static_cast<int64_t>(first_block);
  *first = Table(std::move(joined)).blocks_[0];
  blocks_.erase(first + 1, first + static_cast<int64_t>(count));
  return absl::OkStatus();
}

absl::StatusOr<Table> Table::Share() const {
  Table shared = *this;
  shared.last_is_open_ = false;
  shared.max_rows_.reset();
  shared.first_id_ = first_id_.value_or(0);
  Block& last = shared.blocks_.back();
  if (last.end < RowCount(last.td)) {
    TD_ASSIGN_OR_RETURN(last.td, last.Visible());
    last = {last.td, 0, last.rows()};
  }
  return shared;
}

absl::StatusOr<TensorDict> Table::JoinWith(const JoinOptions& options) const {
  if (blocks_.size() == 1) return blocks_[0].Visible();
  std::vector<RowRun> runs;
  runs.reserve(blocks_.size());
  for (const Block& block : blocks_) runs.push_back({runs.size(), block.begin, block.rows()});
  return JoinRows(Sources(), runs, options);
}

absl::StatusOr<TensorDict> Table::Join(const Demand& demand, Pieces* pieces) const {
  if (IsPlain()) return blocks_[0].td;
  TD_ASSIGN_OR_RETURN(LeafFilter wanted, FilterFor({}, demand));
  return JoinWith({std::move(wanted), pieces});
}

absl::StatusOr<TensorDict> Table::Gather(Rows& rows, const LeafFilter& wanted) const {
  if (IsPlain()) return TakeRows(blocks_[0].td, rows, wanted);
  if (Rows none(Rows::Range{0, 0, 1}); rows.size() == 0) return TakeRows(blocks_[0].td, none);
  return CatchErrors([&] { return JoinRows(Sources(), RunsOf(rows.OnHost()), {wanted}); });
}

absl::StatusOr<Table> Table::PickRows(const RowIndex& index, const LeafFilter& wanted) const {
  TD_ASSIGN_OR_RETURN(Rows picked, Rows::Resolve(index, rows()));
  const std::optional<Rows::Range>& range = picked.range();
  if (!range || range->step > 1 || range->count == 0) {
    TD_ASSIGN_OR_RETURN(TensorDict gathered, Gather(picked, wanted));
    return Table(std::move(gathered));
  }
  Table slice = Sliced(range->start, range->count);
  if (!std::holds_alternative<int64_t>(index.variant())) return slice;
  TD_ASSIGN_OR_RETURN(TensorDict row, slice.blocks_[0].td.Index(slice.blocks_[0].begin));
  return Table(std::move(row));
}

absl::StatusOr<Table> Table::View(absl::Span<const ViewStep> steps, const Demand& demand) const {
  const bool keeps_ids = std::ranges::none_of(steps, PicksRows);
  Table view = *this;
  for (; !steps.empty() && !view.IsPlain(); steps.remove_prefix(1)) {
    if (const auto* index = std::get_if<RowIndex>(&steps.front())) {
      TD_ASSIGN_OR_RETURN(const LeafFilter wanted, FilterFor(steps.subspan(1), demand));
      TD_ASSIGN_OR_RETURN(view, view.PickRows(*index, wanted));
    } else if (view.HasLazyStacks()) {
      // Which keys a stack has depends on all its members, and only on the visible ones.
      TD_ASSIGN_OR_RETURN(LeafFilter wanted, FilterFor(steps, demand));
      TD_ASSIGN_OR_RETURN(TensorDict joined, view.JoinWith({std::move(wanted)}));
      view = Table(std::move(joined));
      break;
    } else {
      for (Block& block : view.blocks_) {
        TD_ASSIGN_OR_RETURN(block.td, ApplyView(block.td, steps.first(1), demand));
        block.stamp = Block::NewStamp();
      }
    }
  }
  if (!steps.empty()) {
    TD_ASSIGN_OR_RETURN(TensorDict td, ApplyView(view.blocks_[0].td, steps, demand));
    view = Table(std::move(td));
  }
  view.first_id_ = keeps_ids ? first_id_ : std::nullopt;
  return view;
}

absl::StatusOr<TensorDict> Table::Header() const {
  const TensorDict& first = blocks_.front().td;
  if (IsPlain() || (first.is_lazy_stack() && first.batch_dims() > 1))
    return Join(Demand::MetadataOnly());
  Node header = HeaderOf(first);
  header.batch_size[0] = rows();
  return Access::Make(std::move(header));
}

absl::StatusOr<TensorDict> Table::Outline() const {
  return IsPlain() || HasLazyStacks() ? Join(Demand::MetadataOnly()) : JoinRows(Sources(), {});
}

absl::StatusOr<std::vector<EntryInfo>> Table::Describe() const {
  TD_ASSIGN_OR_RETURN(const TensorDict outline, Outline());
  std::vector<EntryInfo> entries = outline.Describe();
  if (!IsPlain()) {
    for (EntryInfo& entry : entries) entry.shape[0] = rows();
  }
  return entries;
}

int64_t Table::TensorBytes() const {
  if (IsPlain()) return tdserve::TensorBytes(blocks_[0].td);
  int64_t bytes = 0;
  for (const Block& block : blocks_) bytes += TensorBytesOfRows(block.td, block.begin, block.end);
  return bytes;
}

int64_t Table::NonTensorBytes() const {
  if (IsPlain()) return tdserve::NonTensorBytes(blocks_[0].td);
  int64_t bytes = 0;
  for (const Block& block : blocks_) bytes += tdserve::NonTensorBytes(block.td, block.end);
  return bytes;
}

void Table::CheckInvariants() const {
  if (!InvariantsAreChecked()) return;
  TD_DCHECK(!blocks_.empty()) << "even a table without rows has a block, for its keys";
  for (const Block& block : blocks_) {
    TD_DCHECK(0 <= block.begin && block.begin <= block.end) << "dropped rows precede visible ones";
    TD_DCHECK(block.rows() > 0 || blocks_.size() == 1) << "an empty block is alone";
    TD_DCHECK(block.end == RowCount(block.td) || (&block == &blocks_.back() && last_is_open_))
        << "only an open last block has room";
  }
  TD_DCHECK(rows() <= max_rows_.value_or(INT64_MAX)) << "a bound holds after every change";
}

absl::StatusOr<Grouped> Table::GroupBy(const NestedKey& key) const {
  TD_ASSIGN_OR_RETURN(const TensorDict with_key, Join(Demand::Entry(key)));
  return GroupWith(with_key, key, [&](Rows& order) { return Gather(order, {}); });
}

void Table::VisitStorages(absl::FunctionRef<void(const c10::Storage&)> visit) const {
  for (const Block& block : blocks_)
    VisitStoragesOf(block.td, block.begin, IsPlain() ? SIZE_MAX : block.end, visit);
}

absl::StatusOr<Table::Sampled> Table::Sample(const Sampling& sampling,
                                             absl::Span<const ViewStep> steps) const {
  // Narrowing a lazy stack takes time for each member, so only the drawn ones are narrowed.
  if (!steps.empty() &&
      (!HasLazyStacks() || rows() == 0 || std::ranges::any_of(steps, PicksRows))) {
    TD_ASSIGN_OR_RETURN(const Table view, View(steps, Demand::Everything()));
    return view.Sample(sampling);
  }
  TD_RETURN_IF_ERROR(CheckHasRows("sample"));
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, sampling.count, "rows to draw"));
  const int64_t most = sampling.replacement && rows() > 0 ? INT64_MAX : rows();
  if (sampling.count < 0 || sampling.count > most) {
    return Error(Reason::kInvalidValue, "cannot sample ", sampling.count, " of ", rows(), " rows",
                 sampling.replacement ? "" : " without replacement");
  }
  TD_ASSIGN_OR_RETURN(const at::Tensor picks, Allocate({sampling.count}, at::kLong, at::kCPU));
  Draw(sampling, rows(), picks.mutable_data_ptr<int64_t>());
  Rows picked(picks);
  Sampled sampled;
  const Demand all = Demand::Everything();
  TD_ASSIGN_OR_RETURN(const LeafFilter wanted, FilterFor(steps, all));
  TD_ASSIGN_OR_RETURN(sampled.rows, Gather(picked, wanted));
  TD_ASSIGN_OR_RETURN(sampled.rows, ApplyView(std::move(sampled.rows), steps, all));
  if (first_id_) {
    for (const int64_t row : HostValues(picks)) sampled.ids.push_back(*first_id_ + row);
  }
  return sampled;
}

absl::StatusOr<std::vector<Table>> Table::Map(BlockOperation operation,
                                              const Table* operand) const {
  Table source = *this;
  if (HasLazyStacks() || (operand != nullptr && operand->HasLazyStacks())) {
    TD_ASSIGN_OR_RETURN(TensorDict joined, Join(Demand::Everything()));
    source = Table(std::move(joined));
  }
  std::vector<Table> outcomes;
  int64_t start = 0;
  for (const Block& block : source.blocks_) {
    TensorDict part;
    if (operand != nullptr) {
      Table same_rows =
          source.blocks_.size() == 1 ? *operand : operand->Sliced(start, block.rows());
      // Blocks that shared one storage would keep all of it until the last of them is dropped.
      if (source.blocks_.size() > 1 && operand->blocks_.size() == 1)
        TD_RETURN_IF_ERROR(same_rows.Compact(0, 1));
      TD_ASSIGN_OR_RETURN(part, same_rows.Join(Demand::Everything()));
    }
    TD_ASSIGN_OR_RETURN(TensorDict visible, block.Visible());
    TD_ASSIGN_OR_RETURN(std::vector<TensorDict> results, operation(std::move(visible), part));
    outcomes.resize(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      // An operation on the members of a lazy stack does not know how deep they lie.
      TD_RETURN_IF_ERROR(CheckDepth(DepthOf(results[i])));
      if (start == 0) outcomes[i].blocks_.clear();
      outcomes[i].blocks_.push_back({std::move(results[i]), 0, block.rows()});
      outcomes[i].first_id_ = first_id_;
    }
    start += block.rows();
  }
  return outcomes;
}

}  // namespace tdserve
