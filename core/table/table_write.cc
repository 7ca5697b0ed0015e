// Overwriting rows of a Table. Everything that can fail is done before the first visible change.

#include <algorithm>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/lookup.h"
#include "core/ops/get.h"
#include "core/table/block.h"
#include "core/table/table.h"

namespace tdserve {
namespace {

// The rows of the new values, and of one block, that a write joins; `to` rises.
struct BlockMoves {
  Rows from;
  Rows to;
};

std::string FormOf(const Value& entry) {
  if (!IsTensor(entry.kind()))
    return IsNonTensor(entry.kind()) ? "non-tensor data" : "a tensordict";
  return absl::StrCat(entry.kind() == Kind::kJaggedTensor ? "jagged " : "",
                      DtypeName(DataOf(entry).scalar_type()));
}

// `value`, if it is like `stored` but for having `shape`. One non-tensor value serves any shape.
absl::StatusOr<Value> Matching(const Value& value, const Value& stored, const Shape& shape) {
  if (value.kind() == Kind::kNonTensorData && IsNonTensor(stored.kind())) {
    return NonTensorAccess::Part(value.get<NonTensor>(), 0, shape, /*is_stack=*/false);
  }
  if (FormOf(value) == FormOf(stored) && ShapeOf(value) == shape) return value;
  return Error(Reason::kIncompatible, "expected ", FormOf(stored), " of shape ", FormatShape(shape),
               ", got ", FormOf(value), " of shape ", FormatShape(ShapeOf(value)));
}

// The number of names that lead to the leaf at `path`, or to the lazy stack that holds it.
size_t DenseDepth(const TensorDict& td, Path path) {
  if (td.is_lazy_stack() || path.empty()) return 0;
  const Value* value = EntriesOf(td).Find(path[0]);
  const auto* nested = value != nullptr ? value->get_if<TensorDict>() : nullptr;
  return nested != nullptr ? 1 + DenseDepth(*nested, path.subspan(1)) : path.size();
}

// Unshares the tensordicts on the way.
Value& MutableEntry(TensorDict& td, Path path) {
  Value& value = *Access::Write(td).entries.Find(path[0]);
  return path.size() == 1 ? value : MutableEntry(*value.get_if<TensorDict>(), path.subspan(1));
}

class RowWriter {
 public:
  RowWriter(const TensorDict& values, int64_t value_rows)
      : values_(values), value_rows_(value_rows) {}

  // May replace the block's tensors by equal ones that nobody else holds.
  absl::Status Prepare(TensorDict& block, BlockMoves& moves, const NestedKey& key) {
    const Path path = key.parts();
    const size_t depth = DenseDepth(block, path);
    if (depth < path.size()) return PrepareMembers(block, moves, key, depth);
    const std::optional<Found> found = Find(block, path);
    if (!found)
      return Error(Reason::kKeyNotFound, "it is not stored; add it to all rows with set first");
    const Value& stored = *found->entry;
    const bool nest = stored.kind() == Kind::kJaggedTensor && ComesByRow(key);
    TD_ASSIGN_OR_RETURN(Value value,
                        values_.Get(key, {.as = nest ? GetAs::kJaggedTensor : GetAs::kStored}));
    TD_ASSIGN_OR_RETURN(value, Matching(value, stored, WithRows(ShapeOf(stored), value_rows_)));
    if (moves.to.size() == 0) return absl::OkStatus();
    if (stored.kind() == Kind::kTensor)
      return PrepareTensor(MutableEntry(block, path), moves, value.get<at::Tensor>());

    std::vector<RowRun> runs;
    int64_t next = 0;
    for (int64_t i = 0; i < moves.to.size(); ++i) {
      runs.push_back({0, next, moves.to.OnHost()[i] - next});
      runs.push_back({1, moves.from.OnHost()[i], 1});
      next = moves.to.OnHost()[i] + 1;
    }
    runs.push_back({0, next, RowCount(block) - next});
    TD_ASSIGN_OR_RETURN(Value rebuilt, JoinEntries({&stored, &value}, runs));
    replacements_.emplace_back(&MutableEntry(block, path), std::move(rebuilt));
    return absl::OkStatus();
  }

  void Commit() {
    for (const auto& [target, rows, source] : scatters_) target.index_copy_(0, rows, source);
    for (auto& [entry, value] : replacements_) *entry = std::move(value);
    for (auto& [stack, members] : members_) *stack = std::move(members);
  }

 private:
  struct Scatter {
    at::Tensor target;
    at::Tensor rows;
    at::Tensor source;
  };

  // False if the new values' members, which lists and nesting follow, are not their rows.
  bool ComesByRow(const NestedKey& key) const {
    const std::optional<Found> found = Find(values_, key.parts());
    return !found || found->stack == nullptr || found->stack->stack_dim() == 0;
  }

  absl::Status PrepareTensor(Value& entry, BlockMoves& moves, const at::Tensor& value) {
    at::Tensor& target = *entry.get_if<at::Tensor>();
    if (target.use_count() > 1 || target.storage().use_count() > 1 || !IsPlain(target)) {
      TD_ASSIGN_OR_RETURN(target, CopyTo(target, target.device()));
    }
    TD_ASSIGN_OR_RETURN(at::Tensor source, TakeRows(value, moves.from));
    if (source.device() != target.device()) {
      TD_ASSIGN_OR_RETURN(source, CopyTo(source, target.device()));
    }
    scatters_.push_back({AsBits(target), moves.to.On(target.device()), AsBits(source)});
    return absl::OkStatus();
  }

  absl::Status PrepareMembers(TensorDict& block, BlockMoves& moves, const NestedKey& key,
                              size_t depth) {
    TD_ASSIGN_OR_RETURN(const Value column,
                        values_.Get(key, {.as = ComesByRow(key) ? GetAs::kList : GetAs::kStored}));
    const auto* list = column.get_if<Value::List>();
    const bool shared = column.kind() == Kind::kNonTensorData;
    if (!shared &&
        !StartsWith(list != nullptr ? Shape{std::ssize(*list)} : ShapeOf(column), {value_rows_})) {
      return Error(Reason::kIncompatible, "expected ", value_rows_, " rows");
    }
    const Path path = key.parts();
    TensorDict* stack =
        depth == 0 ? &block : MutableEntry(block, path.first(depth)).get_if<TensorDict>();
    const NestedKey inner = KeyOf(path.subspan(depth));
    for (int64_t i = 0; i < moves.to.size(); ++i) {
      TensorDict* stored_member = &Access::Write(*stack).members[moves.to.OnHost()[i]];
      TensorDict& member = members_.try_emplace(stored_member, *stored_member).first->second;
      const int64_t from = moves.from.OnHost()[i];
      TD_ASSIGN_OR_RETURN(const Value stored, member.Get(inner, TypedGetOptions()));
      if (stored.is_none()) return Error(Reason::kKeyNotFound, "a member does not have it");
      TD_ASSIGN_OR_RETURN(Value value, shared            ? column
                                       : list != nullptr ? (*list)[from]
                                                         : SelectAlong(column, 0, from));
      if (value.kind() == Kind::kList)
        return Error(Reason::kIncompatible, "expected one tensor for each row");
      TD_ASSIGN_OR_RETURN(value, Matching(value, stored, ShapeOf(stored)));
      TD_RETURN_IF_ERROR(member.Set(inner, std::move(value)));
    }
    return absl::OkStatus();
  }

  const TensorDict& values_;
  int64_t value_rows_;
  std::vector<Scatter> scatters_;
  std::vector<std::pair<Value*, Value>> replacements_;
  absl::flat_hash_map<TensorDict*, TensorDict> members_;
};

}  // namespace

absl::Status Table::WriteRows(std::vector<RowMove> moves, int64_t value_rows,
                              const TensorDict& values) {
  TD_RETURN_IF_ERROR(CheckStackedByRow(blocks_.front().td));
  if (!MembersShareKeys(values)) return Error(Reason::kIncompatible, "the new rows' keys differ");
  TD_ASSIGN_OR_RETURN(const TensorDict moved, device() ? values.To(*device()) : values);
  const std::vector<NestedKey> keys =
      values.Keys({.include_nested = true, .leaves_only = true, .is_leaf = IsLeafNonTensor}).List();

  // Of several writes to one row, the last wins.
  std::ranges::reverse(moves);
  std::ranges::stable_sort(moves, {}, &RowMove::to);
  moves.erase(std::ranges::unique(moves, {}, &RowMove::to).begin(), moves.end());

  // Jagged and non-tensor leaves are rebuilt whole, so their block cannot stay open.
  const auto is_rebuilt = [&](const NestedKey& key) {
    const TensorDict& last = blocks_.back().td;
    const auto found =
        DenseDepth(last, key.parts()) == key.size() ? Find(last, key.parts()) : std::nullopt;
    return found && found->entry->kind() != Kind::kTensor;
  };
  const bool touches_last = !moves.empty() && moves.back().to >= rows() - blocks_.back().rows();
  if (touches_last && std::ranges::any_of(keys, is_rebuilt)) TD_RETURN_IF_ERROR(CloseLastBlock());

  RowWriter writer(moved, value_rows);
  auto next = moves.begin();
  int64_t start = 0;
  for (Block& block : blocks_) {
    std::vector<int64_t> from;
    std::vector<int64_t> to;
    for (; next != moves.end() && next->to < start + block.rows(); ++next) {
      from.push_back(next->from);
      to.push_back(block.begin + next->to - start);
    }
    // With no row to write, the first block still checks the values.
    if (!to.empty() || (start == 0 && moves.empty())) {
      if (!to.empty()) block.stamp = Block::NewStamp();
      BlockMoves in_block{Rows(HostTensor(from)), Rows(HostTensor(to))};
      for (const NestedKey& key : keys) {
        const absl::Status status =
            CatchErrors([&] { return writer.Prepare(block.td, in_block, key); });
        if (!status.ok()) return WithContext(status, absl::StrCat("key ", key));
      }
    }
    start += block.rows();
  }
  return CatchErrors([&] {
    writer.Commit();
    return absl::OkStatus();
  });
}

absl::Status Table::SetRows(const RowIndex& index, const TensorDict& values) {
  TD_RETURN_IF_ERROR(CheckHasRows("write rows of"));
  TD_ASSIGN_OR_RETURN(Rows picked, Rows::Resolve(index, rows()));
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, picked.size(), "rows to write"));
  std::vector<RowMove> moves;
  for (const int64_t row : picked.OnHost()) moves.push_back({std::ssize(moves), row});
  if (!std::holds_alternative<int64_t>(index.variant()))
    return WriteRows(std::move(moves), picked.size(), values);
  TD_ASSIGN_OR_RETURN(const TensorDict one_row, TensorDict::LazyStack({values}));
  return WriteRows(std::move(moves), 1, one_row);
}

absl::StatusOr<int64_t> Table::UpdateRows(absl::Span<const int64_t> ids, const TensorDict& values) {
  TD_RETURN_IF_ERROR(CheckHasRows("write rows of"));
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, std::ssize(ids), "rows to write"));
  const int64_t first = first_id_.value_or(0);
  const int64_t end = first + rows();
  std::vector<RowMove> moves;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] < 0 || ids[i] >= end) {
      return Error(Reason::kIndexOutOfRange, "no row has had id ", ids[i], "; the next will have ",
                   end);
    }
    if (ids[i] >= first) moves.push_back({i, ids[i] - first});
  }
  const int64_t skipped = std::ssize(ids) - std::ssize(moves);
  TD_RETURN_IF_ERROR(WriteRows(std::move(moves), std::ssize(ids), values));
  return skipped;
}

}  // namespace tdserve
