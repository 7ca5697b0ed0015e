#include "core/table/reconcile.h"

#include <algorithm>

#include "core/base/check.h"
#include "core/base/shape.h"
#include "core/model/lookup.h"

namespace tdserve {
namespace {

// What lists without elements, such as [[], []], become. Its dtype is only a default, and the lists
// could have held anything.
bool IsBlank(const Value& leaf) {
  const auto* tensor = leaf.get_if<at::Tensor>();
  return tensor != nullptr && tensor->scalar_type() == at::kFloat && tensor->dim() > 1 &&
         tensor->size(-1) == 0;
}

// Gives `blank` the dtype of the tensor or jagged tensor `other`, and the dimensions that it lacks.
// Beside [n, 3] or [n, *, 3], [2, 0] becomes [2, 0] or [2, 0, 3]. Beside [n, 3, *] it becomes
// [2, 3, 0]. The result never has elements, because nothing would fill them.
absl::StatusOr<Value> BlankLike(const Value& blank, const Value& other) {
  Shape shape = ShapeOf(blank);
  const Shape other_shape = TightShapeOf(other);
  if (shape.size() < other_shape.size()) {
    if (std::count(other_shape.begin() + std::ssize(shape), other_shape.end(), kRagged) > 0)
      shape.pop_back();
    shape.insert(shape.end(), other_shape.begin() + std::ssize(shape), other_shape.end());
    std::ranges::replace(shape, kRagged, 0);
  }
  TD_DCHECK(std::ranges::count(shape, 0) > 0) << "a blank stays empty";
  return Allocate(shape, DataOf(other).scalar_type(), DataOf(blank).device());
}

// The shape of a table with the rows of both, without their number.
Shape Merged(Shape a, const Shape& b) {
  MergeShape(a, b);
  return WithRows(std::move(a), 0);
}

std::optional<int64_t> RaggedDimOf(const Shape& shape) {
  const auto ragged = std::ranges::find(shape, kRagged);
  return ragged == shape.end() ? std::nullopt : std::optional(ragged - shape.begin());
}

// Both keep the dimensions in which they agree, and hold lists for the others.
absl::StatusOr<Reconciled> ReconcileNonTensors(const NonTensor& rows, const StoredRows& column,
                                               const Reconciling& how) {
  const Shape stored_shape = ShapeOf(column.model);
  const size_t dims = CountCommonDims(WithRows(rows.batch_size(), 0), stored_shape);
  if (std::cmp_less(dims, how.batch_dims) || (dims < stored_shape.size() && !how.may_change_column))
    return Reconciled();
  TD_ASSIGN_OR_RETURN(Value folded, FoldIntoLists(rows, dims));
  if (dims == stored_shape.size()) return Reconciled{std::move(folded)};
  TD_ASSIGN_OR_RETURN(Value stored, column.join(/*wanted=*/true));
  TD_ASSIGN_OR_RETURN(stored, FoldIntoLists(stored.get<NonTensor>(), dims));
  return Reconciled{std::move(folded), stored};
}

// Inferred rows in the dtype of `model`.
absl::StatusOr<Value> CastToColumn(const Value& rows, const Value& model) {
  if (IsBlank(rows)) return BlankLike(rows, model);
  const c10::ScalarType dtype = DataOf(model).scalar_type();
  TD_ASSIGN_OR_RETURN(Value cast, CastIfLossless(rows, dtype));
  if (!cast.is_none()) return cast;
  return Error(Reason::kIncompatible, "some of these numbers would change as the stored ",
               DtypeName(dtype), "; the first rows decide the dtype, so give those as a tensor");
}

// Makes both jagged in the one dimension in which they differ. `stored` has the column's shape and
// the dtype of `rows`; its values are read only if it `has_values`.
absl::StatusOr<Reconciled> Widen(Value rows, Value stored, bool has_values,
                                 const StoredRows& column, int64_t batch_dims) {
  const Shape shape = TightShapeOf(rows);
  Shape stored_shape = TightShapeOf(stored);
  if (stored_shape.size() != shape.size()) return Reconciled();
  // A drained column no longer shows whether its ragged dimension ever varied.
  if (const auto dim = RaggedDimOf(stored_shape); dim && column.size == 0)
    stored_shape[*dim] = shape[*dim];
  const Shape merged = Merged(stored_shape, shape);
  const std::optional<int64_t> dim =
      RaggedDimOf(merged) ? RaggedDimOf(merged) : RaggedDimOf(ShapeOf(rows));
  if (std::ranges::count(merged, kRagged) > 1 || dim.value_or(batch_dims) < batch_dims)
    return Reconciled();
  TD_ASSIGN_OR_RETURN(rows, WithRaggedDim(rows, dim));
  if (column.size == 0) {
    TD_ASSIGN_OR_RETURN(stored, WithoutRows(rows));
  } else if (!has_values) {
    TD_ASSIGN_OR_RETURN(stored, column.join(/*wanted=*/true));
  }
  TD_ASSIGN_OR_RETURN(stored, WithRaggedDim(stored, dim));
  return Reconciled{std::move(rows), std::move(stored)};
}

absl::StatusOr<Reconciled> ReconcileTensors(Value rows, const StoredRows& column,
                                            const Reconciling& how) {
  const Value& model = column.model;
  if (IsBlank(model) && !IsBlank(rows) && how.may_change_column) {
    TD_ASSIGN_OR_RETURN(Value stored, column.join(/*wanted=*/true));
    TD_ASSIGN_OR_RETURN(stored, BlankLike(stored, rows));
    return Widen(std::move(rows), std::move(stored), /*has_values=*/true, column, how.batch_dims);
  }
  if (how.inferred) {
    TD_ASSIGN_OR_RETURN(rows, CastToColumn(rows, model));
  }
  if (DataOf(rows).scalar_type() != DataOf(model).scalar_type()) return Reconciled();

  const Shape stored_shape = ShapeOf(model);
  const Shape shape = TightShapeOf(rows);
  const std::optional<int64_t> ragged_dim = RaggedDimOf(stored_shape);
  const bool is_jagged = rows.kind() == Kind::kJaggedTensor;
  const bool fits =
      stored_shape.size() == shape.size() && Merged(stored_shape, shape) == stored_shape;
  const bool makes_it_ragged = how.takes_any_length && is_jagged && !ragged_dim;
  if (fits && !makes_it_ragged) {
    TD_ASSIGN_OR_RETURN(rows, WithRaggedDim(rows, ragged_dim));
    return Reconciled{std::move(rows)};
  }
  // A dense tensor has its shape on purpose. So has a jagged column, unless it is ragged in the
  // dimension that torch picks for equal rows.
  const bool is_by_chance = how.inferred || is_jagged || how.takes_any_length;
  if (!how.may_change_column || !is_by_chance || ragged_dim.value_or(1) != 1) return Reconciled();
  TD_ASSIGN_OR_RETURN(Value outline, column.join(/*wanted=*/false));
  return Widen(std::move(rows), std::move(outline), /*has_values=*/false, column, how.batch_dims);
}

}  // namespace

std::optional<ListItems> InferredKeys::Find(Path path) const {
  if (items_.empty()) return std::nullopt;
  if (const auto found = items_.find(KeyOf(path)); found != items_.end()) return found->second;
  for (path.remove_suffix(1); !path.empty(); path.remove_suffix(1)) {
    if (items_.contains(KeyOf(path)))
      return ListItems{NonTensorValue::Tag::kTensor, ListItems::kWholeRows};
  }
  return std::nullopt;
}

absl::StatusOr<TensorDict> InferredKeys::NarrowFloats(
    TensorDict rows, absl::FunctionRef<const Value*(const NestedKey&)> stored_at) const {
  for (const NestedKey& key : wide_floats_) {
    const Value* stored = stored_at(key);
    const bool keeps_digits =
        stored != nullptr &&
        (IsNonTensor(stored->kind()) ||
         (IsTensor(stored->kind()) && DataOf(*stored).scalar_type() != at::kFloat));
    const std::optional<Found> found =
        key.empty() ? std::nullopt : tdserve::Find(rows, key.parts());
    if (keeps_digits || !found || found->entry == nullptr || !IsTensor(found->entry->kind()))
      continue;
    const at::Tensor& wide = DataOf(*found->entry);
    if (wide.scalar_type() != at::kDouble) continue;
    TD_ASSIGN_OR_RETURN(const at::Tensor narrow, Allocate(wide.sizes(), at::kFloat, wide.device()));
    TD_RETURN_IF_ERROR(rows.Set(key, WithData(*found->entry, narrow.copy_(wide))));
  }
  return rows;
}

absl::StatusOr<Reconciled> Reconcile(Value rows, const StoredRows& column, const Reconciling& how) {
  const Value& model = column.model;
  if (!IsLeafNonTensor(rows.kind()) || !IsLeafNonTensor(model.kind())) return Reconciled();
  if (how.inferred && RowCount(rows) == 0) return Reconciled{model};
  // That is how a table keeps the key of an empty list until its first rows come.
  if (!how.has_had_rows && how.may_change_column && model.kind() == Kind::kNonTensorStack) {
    TD_ASSIGN_OR_RETURN(const Value no_rows, WithoutRows(rows));
    return Reconciled{std::move(rows), no_rows};
  }
  if (IsTensor(rows.kind()) && IsTensor(model.kind()))
    return ReconcileTensors(std::move(rows), column, how);
  if (IsTensor(rows.kind())) {
    if (!how.inferred) return Reconciled();
    ListItems items = *how.inferred;
    const int64_t rank = std::ssize(ShapeOf(rows));
    if (items.dims == ListItems::kWholeRows) items.dims = rank - how.batch_dims;
    const int64_t common =
        std::min(static_cast<int64_t>(CountCommonDims(WithRows(ShapeOf(rows), 0), ShapeOf(model))),
                 rank - items.dims);
    if (common < how.batch_dims) return Reconciled();
    TD_ASSIGN_OR_RETURN(rows, AsNonTensors(rows, common, items));
    if (rows.is_none()) return Reconciled();
  }
  if (IsNonTensor(model.kind())) return ReconcileNonTensors(rows.get<NonTensor>(), column, how);

  if (!IsBlank(model) || !how.may_change_column) return Reconciled();
  TD_ASSIGN_OR_RETURN(Value stored, column.join(/*wanted=*/true));
  TD_ASSIGN_OR_RETURN(stored, AsNonTensors(stored, how.batch_dims, {}));
  TD_ASSIGN_OR_RETURN(rows, FoldIntoLists(rows.get<NonTensor>(), how.batch_dims));
  return Reconciled{std::move(rows), stored};
}

}  // namespace tdserve
