#include "core/table/reconcile.h"

#include <algorithm>

#include "core/base/shape.h"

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
absl::StatusOr<Value> BlankLike(const Value& blank, const Value& other) {
  Shape shape = ShapeOf(blank);
  const Shape other_shape = TightShapeOf(other);
  if (shape.size() >= other_shape.size())
    return Allocate(shape, DataOf(other).scalar_type(), DataOf(blank).device());
  // Rows of several dimensions are empty in their ragged one, if they have one.
  if (std::ranges::count(other_shape, kRagged) > 0) shape.pop_back();
  shape.insert(shape.end(), other_shape.begin() + std::ssize(shape), other_shape.end());
  std::ranges::replace(shape, kRagged, 0);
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

absl::StatusOr<Reconciled> WithNewColumn(Value rows, const Value& stored) {
  TD_ASSIGN_OR_RETURN(Value model, WithoutRows(stored));
  Column column(std::move(model));
  TD_RETURN_IF_ERROR(column.Adopt(stored));
  return Reconciled{std::move(rows), std::move(column)};
}

// Both keep the dimensions in which they agree, and hold lists for the others.
absl::StatusOr<Reconciled> ReconcileNonTensors(const NonTensor& rows, const Column& column,
                                               const Reconciling& how) {
  const Shape stored_shape = ShapeOf(column.model());
  const size_t dims = CountCommonDims(WithRows(rows.batch_size(), 0), stored_shape);
  if (std::cmp_less(dims, how.batch_dims) || (dims < stored_shape.size() && !how.may_change_column))
    return Reconciled();
  TD_ASSIGN_OR_RETURN(Value folded, FoldIntoLists(rows, dims));
  if (dims == stored_shape.size()) return Reconciled{std::move(folded)};
  TD_ASSIGN_OR_RETURN(Value stored, column.Join());
  TD_ASSIGN_OR_RETURN(stored, FoldIntoLists(stored.get<NonTensor>(), dims));
  return WithNewColumn(std::move(folded), stored);
}

absl::StatusOr<Reconciled> ReconcileTensors(Value rows, const Column& column,
                                            const Reconciling& how) {
  const Value& model = column.model();
  const bool was_jagged = rows.kind() == Kind::kJaggedTensor;
  const bool column_is_blank = IsBlank(model) && how.may_change_column && !IsBlank(rows);
  if (how.inferred && !column_is_blank) {
    TD_ASSIGN_OR_RETURN(rows, IsBlank(rows) ? BlankLike(rows, model)
                                            : CastIfLossless(rows, DataOf(model).scalar_type()));
  }
  if (rows.is_none() ||
      (DataOf(rows).scalar_type() != DataOf(model).scalar_type() && !column_is_blank)) {
    return Reconciled();
  }
  const Shape shape = TightShapeOf(rows);
  if (const Shape stored = ShapeOf(model);
      !column_is_blank && stored.size() == shape.size() && Merged(stored, shape) == stored) {
    TD_ASSIGN_OR_RETURN(rows, WithRaggedDim(rows, RaggedDimOf(stored)));
    return Reconciled{std::move(rows)};
  }

  // A dense tensor has its shape on purpose. So has a jagged column, unless it is ragged in the
  // dimension that torch picks for equal rows.
  const std::optional<int64_t> ragged_dim = RaggedDimOf(ShapeOf(model));
  if (!how.may_change_column || !(how.inferred || was_jagged || column_is_blank) ||
      ragged_dim.value_or(1) != 1) {
    return Reconciled();
  }
  TD_ASSIGN_OR_RETURN(Value stored, column.Join(/*wanted=*/false));
  if (column_is_blank) {
    TD_ASSIGN_OR_RETURN(stored, BlankLike(stored, rows));
  }
  Shape stored_shape = TightShapeOf(stored);
  if (stored_shape.size() != shape.size()) return Reconciled();
  // A drained column no longer shows whether its ragged dimension ever varied.
  if (ragged_dim && column.size() == 0) stored_shape[1] = shape[1];
  const Shape merged = Merged(stored_shape, shape);
  const std::optional<int64_t> dim = RaggedDimOf(merged);
  if (std::ranges::count(merged, kRagged) > 1 || (dim && *dim < how.batch_dims))
    return Reconciled();
  TD_ASSIGN_OR_RETURN(rows, WithRaggedDim(rows, dim));
  if (column.size() == 0) {
    TD_ASSIGN_OR_RETURN(stored, WithoutRows(rows));
  } else if (!column_is_blank) {
    TD_ASSIGN_OR_RETURN(stored, column.Join());
  }
  TD_ASSIGN_OR_RETURN(stored, WithRaggedDim(stored, dim));
  return WithNewColumn(std::move(rows), stored);
}

}  // namespace

std::optional<ListItems> InferredKeys::Find(Path path) const {
  for (; !items_.empty() && !path.empty(); path.remove_suffix(1)) {
    if (const auto found = items_.find(KeyOf(path)); found != items_.end()) return found->second;
  }
  return std::nullopt;
}

absl::StatusOr<Reconciled> Reconcile(Value rows, const Column& column, const Reconciling& how) {
  const Value& model = column.model();
  if (!IsLeafNonTensor(rows.kind()) || !IsLeafNonTensor(model.kind())) return Reconciled();
  if (how.inferred && RowCount(rows) == 0) return Reconciled{model};
  // That is how a table keeps the key of an empty list until its first rows come.
  if (!how.has_had_rows && how.may_change_column && model.kind() == Kind::kNonTensorStack) {
    TD_ASSIGN_OR_RETURN(const Value no_rows, WithoutRows(rows));
    return WithNewColumn(std::move(rows), no_rows);
  }
  if (IsTensor(rows.kind()) && IsTensor(model.kind()))
    return ReconcileTensors(std::move(rows), column, how);
  if (IsTensor(rows.kind())) {
    if (!how.inferred) return Reconciled();
    const int64_t common = std::min<int64_t>(
        static_cast<int64_t>(CountCommonDims(WithRows(ShapeOf(rows), 0), ShapeOf(model))),
        std::ssize(ShapeOf(rows)) - how.inferred->dims);
    if (common < how.batch_dims) return Reconciled();
    TD_ASSIGN_OR_RETURN(rows, AsNonTensors(rows, common, *how.inferred));
    if (rows.is_none()) return Reconciled();
  }
  if (IsNonTensor(model.kind())) return ReconcileNonTensors(rows.get<NonTensor>(), column, how);

  if (!IsBlank(model) || !how.may_change_column) return Reconciled();
  TD_ASSIGN_OR_RETURN(Value stored, column.Join());
  TD_ASSIGN_OR_RETURN(stored, AsNonTensors(stored, how.batch_dims, {}));
  TD_ASSIGN_OR_RETURN(rows, FoldIntoLists(rows.get<NonTensor>(), how.batch_dims));
  return WithNewColumn(std::move(rows), stored);
}

}  // namespace tdserve
