// Overwriting rows of a Table.

#include <algorithm>

#include <absl/container/btree_map.h>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/lookup.h"
#include "core/ops/get.h"
#include "core/table/conform.h"
#include "core/table/table.h"

namespace tdserve {
namespace {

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

// Checks new values against the columns of a set, key by key, and overwrites those.
class RowWriter {
 public:
  RowWriter(ColumnSet& set, absl::Span<const RowMove> moves, const TensorDict& values,
            const InferredKeys& inferred, int64_t value_rows, int64_t weight)
      : set_(set),
        moves_(moves),
        values_(values),
        inferred_(inferred),
        value_rows_(value_rows),
        weight_(weight),
        column_numbers_(set.NumberColumns()) {}

  absl::Status Write(const NestedKey& key) {
    const TensorDict& schema = set_.schema.get<TensorDict>();
    const Path path = key.parts();
    const size_t depth = DenseDepth(schema, path);
    const Value* stored = &set_.schema;
    if (depth > 0) {
      const std::optional<Found> found = Find(schema, path.first(depth));
      if (!found)
        return Error(Reason::kKeyNotFound, "it is not stored; add it to all rows with set first");
      stored = found->entry;
    }
    if (depth < path.size()) return EditMembers(column_numbers_.at(stored), key, depth);
    const bool nest = stored->kind() == Kind::kJaggedTensor && ComesByRow(key);
    TD_ASSIGN_OR_RETURN(Value value,
                        values_.Get(key, {.as = nest ? GetAs::kJaggedTensor : GetAs::kStored}));
    Column& column = set_.columns[column_numbers_.at(stored)];
    TD_ASSIGN_OR_RETURN(value, Fit(std::move(value), column, path));
    return column.Overwrite(moves_, value, weight_);
  }

  // A member of a lazy stack is replaced as a whole, once all its keys have been written.
  absl::Status Finish() {
    for (auto& [number, members] : edited_members_) {
      std::vector<RowMove> moves;
      for (const RowMove& move : moves_) moves.push_back({std::ssize(moves), move.to});
      Column& column = set_.columns[number];
      TD_RETURN_IF_ERROR(column.Overwrite(
          moves, Restack(column.model().get<TensorDict>(), std::move(members), 0), weight_));
    }
    return has_new_forms_ ? set_.RebuildSchema() : set_.UpdateSchema();
  }

  bool has_new_forms() const { return has_new_forms_; }

 private:
  // Only a plain list may change its column's form, which earlier lists had by chance.
  absl::StatusOr<Value> Fit(Value value, Column& column, Path path) {
    const Shape shape = WithRows(ShapeOf(column.model()), value_rows_);
    absl::StatusOr<Value> matching = Matching(value, column.model(), shape);
    if (matching.ok() || !IsLeafNonTensor(value.kind())) return matching;
    const std::optional<ListItems> inferred = inferred_.Find(path);
    if (inferred && ShapeOf(value).empty() && value.kind() == Kind::kTensor) {
      // One number serves each row, also where rows have the shape [1].
      const bool has_one_each = c10::multiply_integers(c10::IntArrayRef(shape).slice(1)) == 1;
      value = DataOf(value).expand(has_one_each ? shape : Shape{value_rows_});
    }
    const TensorDict& schema = set_.schema.get<TensorDict>();
    TD_ASSIGN_OR_RETURN(const TensorDict holder,
                        path.size() == 1 ? schema : schema.At(KeyOf(path.first(path.size() - 1))));
    if (!StartsWith(ShapeOf(value), WithRows(holder.batch_size(), value_rows_))) return matching;
    TD_ASSIGN_OR_RETURN(Reconciled reconciled,
                        Reconcile(value, RowsIn(column),
                                  {.inferred = inferred,
                                   .batch_dims = holder.batch_dims(),
                                   .may_change_column = inferred && !moves_.empty()}));
    if (reconciled.rows.is_none()) return matching;
    if (!reconciled.stored.is_none()) {
      has_new_forms_ = true;
      TD_ASSIGN_OR_RETURN(column, Column::Of(reconciled.stored));
    }
    return std::move(reconciled.rows);
  }

  // False if the new values' members, which lists and nesting follow, are not their rows.
  bool ComesByRow(const NestedKey& key) const {
    const std::optional<Found> found = Find(values_, key.parts());
    return !found || found->stack == nullptr || found->stack->stack_dim() == 0;
  }

  absl::Status EditMembers(size_t column_number, const NestedKey& key, size_t depth) {
    TD_ASSIGN_OR_RETURN(const Value column,
                        values_.Get(key, {.as = ComesByRow(key) ? GetAs::kList : GetAs::kStored}));
    const auto* list = column.get_if<Value::List>();
    const bool shared = column.kind() == Kind::kNonTensorData;
    if (!shared &&
        !StartsWith(list != nullptr ? Shape{std::ssize(*list)} : ShapeOf(column), {value_rows_})) {
      return Error(Reason::kIncompatible, "expected ", value_rows_, " rows");
    }
    if (moves_.empty()) return absl::OkStatus();
    std::vector<TensorDict>& members = edited_members_[column_number];
    if (members.empty()) {
      std::vector<int64_t> rows;
      for (const RowMove& move : moves_) rows.push_back(move.to);
      RowGather unused;
      TD_ASSIGN_OR_RETURN(const Value stack,
                          set_.columns[column_number].Gather(rows, true, unused));
      members.assign(stack.get<TensorDict>().members().begin(),
                     stack.get<TensorDict>().members().end());
    }
    const NestedKey inner = KeyOf(Path(key.parts()).subspan(depth));
    for (size_t i = 0; i < moves_.size(); ++i) {
      const int64_t from = moves_[i].from;
      TD_ASSIGN_OR_RETURN(const Value stored, members[i].Get(inner, TypedGetOptions()));
      if (stored.is_none()) return Error(Reason::kKeyNotFound, "a member does not have it");
      TD_ASSIGN_OR_RETURN(Value value, shared            ? column
                                       : list != nullptr ? (*list)[from]
                                                         : SelectAlong(column, 0, from));
      if (value.kind() == Kind::kList)
        return Error(Reason::kIncompatible, "expected one tensor for each row");
      if (IsTensor(value.kind()) && IsTensor(stored.kind()) && inferred_.Find(key.parts())) {
        TD_ASSIGN_OR_RETURN(Value cast, CastIfLossless(value, DataOf(stored).scalar_type()));
        if (!cast.is_none()) value = std::move(cast);
      }
      TD_ASSIGN_OR_RETURN(value, Matching(value, stored, ShapeOf(stored)));
      TD_RETURN_IF_ERROR(members[i].Set(inner, std::move(value)));
    }
    return absl::OkStatus();
  }

  ColumnSet& set_;
  absl::Span<const RowMove> moves_;
  const TensorDict& values_;
  const InferredKeys& inferred_;
  int64_t value_rows_;
  int64_t weight_;                                                   // Of `values_`.
  absl::flat_hash_map<const Value*, size_t> column_numbers_;         // By the schema's entry.
  absl::btree_map<size_t, std::vector<TensorDict>> edited_members_;  // One for each move.
  bool has_new_forms_ = false;
};

}  // namespace

absl::StatusOr<TensorDict> Table::NarrowFloats(const TensorDict& values,
                                               const InferredKeys& inferred) const {
  if (!inferred.has_wide_floats()) return values;
  // Of a lazy stack, only a member has entries.
  TD_ASSIGN_OR_RETURN(const TensorDict model,
                      rows() > 0 && HasLazyStack(form()) ? ReadRows(rows() - 1, 1) : form());
  return CatchErrors([&] {
    return inferred.NarrowFloats(values, [&](const NestedKey& key) -> const Value* {
      const std::optional<Found> found = key.empty() ? std::nullopt : Find(model, key.parts());
      // An empty list has left a non-tensor stack there, which says nothing.
      return !found || (next_id() == 0 && IsNonTensor(found->first().kind())) ? nullptr
                                                                              : &found->first();
    });
  });
}

absl::Status Table::WriteRows(std::vector<RowMove> moves, int64_t value_rows,
                              const TensorDict& values, const InferredKeys& inferred) {
  TD_RETURN_IF_ERROR(CheckStackedByRow(form()));
  if (!MembersShareKeys(values)) return Error(Reason::kIncompatible, "the new rows' keys differ");
  TD_ASSIGN_OR_RETURN(const TensorDict moved, device() ? values.To(*device()) : values);
  const std::vector<NestedKey> keys =
      values.Keys({.include_nested = true, .leaves_only = true, .is_leaf = IsLeafNonTensor}).List();

  // Of several writes to one row, the last wins.
  std::ranges::reverse(moves);
  std::ranges::stable_sort(moves, {}, &RowMove::to);
  moves.erase(std::ranges::unique(moves, {}, &RowMove::to).begin(), moves.end());

  TD_ASSIGN_OR_RETURN(ByColumn content, ToColumns());
  const auto count_shared = [&] {
    return std::ranges::count_if(content.set.columns, &Column::has_shared_rows);
  };
  const int64_t shared_count = count_shared();
  const int64_t write_weight = tdserve::TensorBytes(values) + tdserve::NonTensorBytes(values);
  RowWriter writer(content.set, moves, moved, inferred, value_rows, write_weight);
  for (const NestedKey& key : keys) {
    const absl::Status status = CatchErrors([&] { return writer.Write(key); });
    if (!status.ok()) return WithContext(status, absl::StrCat("key ", key));
  }
  if (moves.empty()) return absl::OkStatus();
  TD_RETURN_IF_ERROR(CatchErrors([&] { return writer.Finish(); }));
  const auto weigh = [&](int64_t start, int64_t count) { return content.set.Weigh(start, count); };
  if (count_shared() != shared_count || writer.has_new_forms()) {
    content.sections.CutAgain(weigh(0, rows()));  // Every row has changed.
  } else {
    content.sections.MarkChanged(moves, write_weight / value_rows, weigh);
  }
  Replace(std::move(content));
  return absl::OkStatus();
}

absl::Status Table::SetRows(const RowIndex& index, const TensorDict& values,
                            const InferredKeys& inferred) {
  TD_RETURN_IF_ERROR(CheckHasRows("write rows of"));
  TD_ASSIGN_OR_RETURN(Rows picked, Rows::Resolve(index, rows()));
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, picked.size(), "rows to write"));
  std::vector<RowMove> moves;
  for (const int64_t row : picked.OnHost()) moves.push_back({std::ssize(moves), row});
  TD_ASSIGN_OR_RETURN(const TensorDict narrowed, NarrowFloats(values, inferred));
  if (!std::holds_alternative<int64_t>(index.variant()))
    return WriteRows(std::move(moves), picked.size(), narrowed, inferred);
  TD_ASSIGN_OR_RETURN(const TensorDict one_row, TensorDict::LazyStack({narrowed}));
  return WriteRows(std::move(moves), 1, one_row, inferred);
}

absl::StatusOr<int64_t> Table::UpdateRows(absl::Span<const int64_t> ids, const TensorDict& values,
                                          const InferredKeys& inferred) {
  TD_RETURN_IF_ERROR(CheckHasRows("write rows of"));
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, std::ssize(ids), "rows to write"));
  TD_RETURN_IF_ERROR(CheckWereGiven(ids));
  const RowIds own = ids_.value_or(RowIds());
  std::vector<RowMove> moves;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    if (const std::optional<int64_t> row = own.RowOf(ids[i], rows())) moves.push_back({i, *row});
  }
  const int64_t skipped = std::ssize(ids) - std::ssize(moves);
  TD_ASSIGN_OR_RETURN(const TensorDict narrowed, NarrowFloats(values, inferred));
  TD_RETURN_IF_ERROR(WriteRows(std::move(moves), std::ssize(ids), narrowed, inferred));
  return skipped;
}

}  // namespace tdserve
