// Every change of shape is made of two: merging adjacent batch dimensions into one, and splitting
// one into several. Neither changes the order of the elements.
//
// A lazy stack's own dimension, and the rows of a jagged tensor, cannot be regrouped where they
// lie. A tensordict that has such a dimension is cut into parts, which are then stacked lazily.

#include "core/ops/reshape.h"

#include <algorithm>

#include <ATen/TensorUtils.h>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/rows.h"
#include "core/ops/narrow.h"

namespace tdserve {
namespace {

// `values` with its `count` elements from `dim` on replaced.
template <typename Vector>
Vector Spliced(Vector values, int64_t dim, int64_t count, const Vector& replacement) {
  values.erase(values.begin() + dim, values.begin() + dim + count);
  values.insert(values.begin() + dim, replacement.begin(), replacement.end());
  return values;
}

absl::StatusOr<int64_t> ResolveDim(int64_t dim, int64_t rank, const TensorDict& td) {
  if (dim >= -rank && dim < rank) return dim < 0 ? dim + rank : dim;
  return Error(Reason::kIndexOutOfRange, "dimension ", dim, " is out of range for the batch size ",
               FormatShape(td.batch_size()));
}

// `sizes` with its -1, if it has one, worked out.
absl::StatusOr<Shape> ResolveSizes(const Shape& sizes, int64_t elements) {
  Shape resolved = sizes;
  const auto open = std::ranges::find(resolved, -1);
  if (open != resolved.end()) *open = 1;
  const absl::StatusOr<int64_t> known = CountElements(resolved);
  if (ReasonOf(known.status()) == Reason::kLimitExceeded) return known.status();
  if (known.ok() && open == resolved.end() && *known == elements) return resolved;
  if (known.ok() && open != resolved.end() && *known > 0 && elements % *known == 0) {
    *open = elements / *known;
    return resolved;
  }
  return Error(Reason::kIncompatible, "the sizes ", FormatShape(sizes), " do not fit ", elements,
               " elements");
}

// Collects the members of new lazy stacks. Each has headers for all its entries, so a short request
// could ask for more of them than fit in memory. `entries` counts those of a whole step.
class Parts {
 public:
  explicit Parts(int64_t& entries) : entries_(entries) {}

  // Refuses at once what `count` parts like `model` would be refused for later.
  absl::Status Expect(int64_t count, const TensorDict& model) const {
    // A view of a tensor takes about twice what an entry is charged.
    const double entries = static_cast<double>(count) * static_cast<double>(CountEntries(model));
    TD_RETURN_IF_ERROR(Check(static_cast<int64_t>(std::min(entries, 0x1p60)) + entries_));
    return CheckMetadataRoom(2 * entries * static_cast<double>(EntryMap::WeightOf("")));
  }

  absl::Status Add(absl::StatusOr<Value> part) {
    TD_RETURN_IF_ERROR(part.status());
    return Check(entries_ +=
                 CountEntries(parts_.emplace_back(std::move(*part->get_if<TensorDict>()))));
  }

  const std::vector<TensorDict>& list() const { return parts_; }
  TensorDict Stack(int64_t dim) && { return Restack({}, std::move(parts_), dim); }

 private:
  static absl::Status Check(int64_t entries) {
    return CheckLimit(&Limits::max_entries, entries, "entries, with those of every member,");
  }

  std::vector<TensorDict> parts_;
  int64_t& entries_;
};

bool MustBeCut(const TensorDict& td, int64_t dim, int64_t count) {
  // A new first dimension goes outside, so that a stack of rows can still be padded.
  if (td.is_lazy_stack())
    return (dim <= td.stack_dim() && td.stack_dim() < dim + count) || (dim == 0 && count == 0);
  return dim == 0 && std::ranges::any_of(EntriesOf(td).items(), [](const auto& item) {
           return item.value.kind() == Kind::kJaggedTensor;
         });
}

class Reshaper {
 public:
  explicit Reshaper(const LeafFilter& wanted) : wanted_(wanted) {}

  // Makes one unnamed dimension of `count`, which may be 0 to add one of size 1.
  absl::StatusOr<TensorDict> Merge(const TensorDict& td, int64_t dim, int64_t count) {
    const auto merge = [&](const TensorDict& inner, int64_t at) { return Merge(inner, at, count); };
    if (td.is_lazy_stack() && td.members().empty()) return Hollowed(td, td.stack_dim(), dim, merge);
    if (MustBeCut(td, dim, count) && (td.is_lazy_stack() || count != 1)) {
      std::vector<TensorDict> wholes = {td};
      for (int64_t level = 0; level < count; ++level) {
        Parts parts(part_entries_);
        for (const TensorDict& whole : wholes) TD_RETURN_IF_ERROR(Unbind(whole, dim, parts));
        wholes = parts.list();
      }
      return wholes.empty() ? Hollowed(td, dim, dim, merge) : Restack({}, std::move(wholes), dim);
    }
    if (td.is_lazy_stack()) return InMembers(td, dim, 1 - count, merge);
    const int64_t size =
        c10::multiply_integers(c10::IntArrayRef(td.batch_size()).slice(dim, count));
    return InEntries(td, dim, count, {size}, DimNames(1), merge);
  }

  // Makes dimensions with these sizes and names of one. With none, it drops one of size 1.
  absl::StatusOr<TensorDict> Split(const TensorDict& td, int64_t dim, Shape sizes,
                                   const DimNames& names) {
    if (const int64_t size = td.batch_size()[dim]; size != kRagged) {
      TD_ASSIGN_OR_RETURN(sizes, ResolveSizes(sizes, size));
    }
    const auto split = [&](const TensorDict& inner, int64_t at) {
      return Split(inner, at, sizes, names);
    };
    if (td.is_lazy_stack() && td.members().empty()) return Hollowed(td, td.stack_dim(), dim, split);
    if (MustBeCut(td, dim, 1) && (td.is_lazy_stack() || sizes.size() != 1)) {
      if (td.batch_size()[dim] == 0) return Hollowed(td, dim, dim, split);
      return SplitIntoParts(td, dim, sizes, names);
    }
    if (td.is_lazy_stack()) return InMembers(td, dim, std::ssize(sizes) - 1, split);
    return InEntries(td, dim, 1, sizes, names, split);
  }

 private:
  using Change = absl::FunctionRef<absl::StatusOr<TensorDict>(const TensorDict&, int64_t dim)>;

  static absl::Status Unbind(const TensorDict& td, int64_t dim, Parts& parts) {
    if (td.batch_size()[dim] == kRagged) {
      return Error(Reason::kIncompatible, "the members of a lazy stack differ in dimension ", dim,
                   ", which comes before the stack's own");
    }
    const Value whole = td;
    for (int64_t i = 0; i < td.batch_size()[dim]; ++i) {
      TD_RETURN_IF_ERROR(parts.Add(SelectAlong(whole, dim, i)));
      // Members exist already, and are charged for.
      if (i == 0 && (!td.is_lazy_stack() || td.stack_dim() != dim))
        TD_RETURN_IF_ERROR(parts.Expect(td.batch_size()[dim] - 1, parts.list().back()));
    }
    return absl::OkStatus();
  }

  // For a tensordict without elements, which has no parts to stack.
  static absl::StatusOr<TensorDict> Hollowed(const TensorDict& td, int64_t empty_dim, int64_t dim,
                                             Change change) {
    TD_ASSIGN_OR_RETURN(const TensorDict dense, DenseAndEmpty(td, empty_dim));
    return change(dense, dim);
  }

  // For a change that leaves the stack's dimension alone, and adds `added_dims` to the rank.
  static absl::StatusOr<TensorDict> InMembers(const TensorDict& stack, int64_t dim,
                                              int64_t added_dims, Change change) {
    const bool is_after = dim > stack.stack_dim();
    std::vector<TensorDict> members;
    for (const TensorDict& member : stack.members()) {
      TD_ASSIGN_OR_RETURN(members.emplace_back(), change(member, is_after ? dim - 1 : dim));
    }
    return Restack(stack, std::move(members), stack.stack_dim() + (is_after ? 0 : added_dims));
  }

  absl::StatusOr<TensorDict> SplitIntoParts(const TensorDict& td, int64_t dim, const Shape& sizes,
                                            const DimNames& names) {
    if (sizes.empty()) return IndexRows(td, 0, wanted_, dim);
    TensorDict stack = td;
    if (sizes.size() > 1) {
      const int64_t step = td.batch_size()[dim] / sizes[0];
      Parts parts(part_entries_);
      for (int64_t start = 0; start < td.batch_size()[dim]; start += step) {
        TD_ASSIGN_OR_RETURN(const TensorDict part,
                            IndexRows(td, Slice{start, start + step}, {}, dim));
        TD_RETURN_IF_ERROR(parts.Add(Split(part, dim, Erased(sizes, 0), Erased(names, 0))));
      }
      stack = std::move(parts).Stack(dim);
    }
    Node node = Access::Read(stack);
    node.stack_dim_name = names[0];
    return Access::Make(std::move(node));
  }

  absl::StatusOr<TensorDict> InEntries(const TensorDict& td, int64_t dim, int64_t count,
                                       const Shape& sizes, const DimNames& names, Change change) {
    Node node = HeaderOf(td);
    node.batch_size = Spliced(td.batch_size(), dim, count, sizes);
    TD_RETURN_IF_ERROR(CountElements(node.batch_size).status());
    TD_RETURN_IF_ERROR(CheckBatchSize(node.batch_size));
    node.names = Spliced(td.names(), dim, count, names);
    if (node.names == DimNames(node.names.size())) node.names.clear();
    for (const auto& [name, value] : EntriesOf(td).items()) {
      path_.push_back(name);
      const auto* nested = value.get_if<TensorDict>();
      TD_ASSIGN_OR_RETURN(Value changed, nested != nullptr
                                             ? absl::StatusOr<Value>(change(*nested, dim))
                                             : InLeaf(value, dim, count, sizes));
      path_.pop_back();
      node.entries.Put(name, std::move(changed));
    }
    return Access::Make(std::move(node));
  }

  absl::StatusOr<Value> InLeaf(const Value& leaf, int64_t dim, int64_t count,
                               const Shape& sizes) const {
    const auto* jagged = leaf.get_if<JaggedTensor>();
    if (jagged != nullptr && dim == 0) return leaf;  // One dimension stays one, or it would be cut.
    // Between its rows and its ragged dimension, a jagged tensor has the dimensions of its data.
    Shape shape =
        Spliced(jagged != nullptr ? DataOf(leaf).sizes().vec() : ShapeOf(leaf), dim, count, sizes);
    TD_RETURN_IF_ERROR(CountElements(shape).status());
    if (const auto* data = leaf.get_if<NonTensor>())
      return NonTensorAccess::Part(*data, 0, std::move(shape), data->is_stack());
    TD_ASSIGN_OR_RETURN(at::Tensor tensor, Reshaped(DataOf(leaf), shape));
    if (jagged == nullptr) return tensor;
    TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_rank, tensor.dim() + 1, "dimensions"));
    return JaggedAccess::Make(std::move(tensor), jagged->offsets(),
                              jagged->ragged_dim() + std::ssize(sizes) - count);
  }

  absl::StatusOr<at::Tensor> Reshaped(const at::Tensor& tensor, const Shape& shape) const {
    if (at::detail::computeStride(tensor.sizes(), tensor.strides(), shape))
      return tensor.view(shape);
    if (wanted_ && !wanted_(path_)) return Placeholder(tensor, shape);
    TD_ASSIGN_OR_RETURN(const at::Tensor copy, CopyTo(tensor, tensor.device()));
    return copy.view(shape);
  }

  const LeafFilter& wanted_;
  std::vector<std::string> path_;
  int64_t part_entries_ = 0;
};

// Picks the elements one by one, which also works where members differ in their sizes.
absl::StatusOr<TensorDict> PointsOfStack(const TensorDict& stack, const PointsStep& points,
                                         int64_t new_dim) {
  int64_t entries = 0;
  Parts parts(entries);
  for (size_t point = 0; point < points.positions[0].size(); ++point) {
    TensorDict part = stack;
    for (int64_t i = 0; i < std::ssize(points.dims); ++i) {
      TD_ASSIGN_OR_RETURN(part,
                          IndexRows(part, points.positions[i][point], {}, points.dims[i] - i));
    }
    TD_RETURN_IF_ERROR(parts.Add(part));
  }
  return std::move(parts).Stack(new_dim);
}

// Merges the dimensions from `first` up to the last indexed one, and picks along that. Those of
// them that are not indexed are picked whole for each point, and split off again.
absl::StatusOr<TensorDict> PointsOfDense(const TensorDict& td, const PointsStep& points,
                                         int64_t first, const LeafFilter& wanted) {
  const int64_t count = points.dims.back() + 1 - first;
  std::vector<int64_t> starts(points.positions[0].size());
  std::vector<int64_t> within = {0};  // The elements of one point, from its start.
  Shape sizes = {std::ssize(starts)};
  DimNames names(1);
  for (int64_t dim = first, next = 0; dim < first + count; ++dim) {
    const int64_t size = td.batch_size()[dim];
    const int64_t stride = c10::multiply_integers(
        c10::IntArrayRef(td.batch_size()).slice(dim + 1, first + count - dim - 1));
    if (dim == points.dims[next]) {
      TD_ASSIGN_OR_RETURN(Rows positions,
                          Rows::Resolve(RowIndex::Rows(points.positions[next++]), size, dim));
      const c10::IntArrayRef list = positions.OnHost();
      for (size_t i = 0; i < starts.size(); ++i) starts[i] += list[i] * stride;
      continue;
    }
    sizes.push_back(size);
    names.push_back(td.names()[dim]);
    TD_ASSIGN_OR_RETURN(const int64_t elements, CountElements(sizes));
    TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, elements, "elements to pick"));
    std::vector<int64_t> finer;
    for (int64_t i = 0; elements > 0 && i < std::ssize(within) * size; ++i)
      finer.push_back(within[i / size] + (i % size * stride));
    within = std::move(finer);
  }
  std::vector<int64_t> picks;
  for (const int64_t start : starts) {
    for (const int64_t offset : within) picks.push_back(start + offset);
  }
  Reshaper reshaper(wanted);
  TD_ASSIGN_OR_RETURN(TensorDict picked, reshaper.Merge(td, first, count));
  TD_ASSIGN_OR_RETURN(picked, IndexRows(picked, RowIndex::Rows(std::move(picks)), wanted, first));
  return reshaper.Split(picked, first, sizes, names);
}

class StepRunner {
 public:
  StepRunner(const TensorDict& td, const LeafFilter& wanted)
      : td_(td), wanted_(wanted), reshaper_(wanted) {}

  absl::StatusOr<TensorDict> operator()(const AlongStep& step) const {
    TD_ASSIGN_OR_RETURN(const int64_t dim, Dim(step.dim));
    return IndexRows(td_, step.index, wanted_, dim);
  }

  absl::StatusOr<TensorDict> operator()(PointsStep step) const {
    const auto is_as_long = [&](const auto& list) {
      return list.size() == step.positions[0].size();
    };
    if (step.dims.empty() || step.dims.size() != step.positions.size() ||
        !std::ranges::all_of(step.positions, is_as_long)) {
      return Error(Reason::kInvalidValue, "points need an equally long list for each dimension");
    }
    for (int64_t& dim : step.dims) {
      TD_ASSIGN_OR_RETURN(dim, Dim(dim));
    }
    if (std::ranges::adjacent_find(step.dims, std::greater_equal()) != step.dims.end())
      return Error(Reason::kInvalidValue, "the dimensions ", FormatShape(step.dims), " must rise");
    const bool are_adjacent = step.dims.back() - step.dims.front() < std::ssize(step.dims);
    const int64_t new_dim = are_adjacent ? step.dims.front() : 0;
    if (!td_.is_lazy_stack()) return PointsOfDense(td_, step, new_dim, wanted_);
    if (!step.positions[0].empty()) return PointsOfStack(td_, step, new_dim);
    TD_ASSIGN_OR_RETURN(const TensorDict empty, DenseAndEmpty(td_, step.dims.front()));
    return PointsOfDense(empty, step, new_dim, wanted_);
  }

  absl::StatusOr<TensorDict> operator()(const ReshapeStep& step) {
    TD_ASSIGN_OR_RETURN(const TensorDict flat, reshaper_.Merge(td_, 0, td_.batch_dims()));
    return reshaper_.Split(flat, 0, step.sizes, DimNames(step.sizes.size()));
  }

  absl::StatusOr<TensorDict> operator()(const FlattenStep& step) {
    if (td_.batch_dims() == 0 && step.start_dim == 0 && step.end_dim == -1)
      return reshaper_.Merge(td_, 0, 0);
    TD_ASSIGN_OR_RETURN(const int64_t start, Dim(step.start_dim));
    TD_ASSIGN_OR_RETURN(const int64_t end, Dim(step.end_dim));
    if (end < start) {
      return Error(Reason::kInvalidValue, "cannot flatten from dimension ", start,
                   " back to dimension ", end);
    }
    return start == end ? td_ : reshaper_.Merge(td_, start, end + 1 - start);
  }

  absl::StatusOr<TensorDict> operator()(const UnflattenStep& step) {
    TD_ASSIGN_OR_RETURN(const int64_t dim, Dim(step.dim));
    if (step.sizes.empty()) return Error(Reason::kIncompatible, "unflattening needs some sizes");
    DimNames names(step.sizes.size());
    names.back() = td_.names()[dim];
    return reshaper_.Split(td_, dim, step.sizes, names);
  }

  absl::StatusOr<TensorDict> operator()(const SqueezeStep& step) {
    std::optional<int64_t> only;
    if (step.dim) {
      TD_ASSIGN_OR_RETURN(only, Dim(*step.dim));
    }
    TensorDict squeezed = td_;
    for (int64_t dim = td_.batch_dims() - 1; dim >= 0; --dim) {
      if (td_.batch_size()[dim] != 1 || dim != only.value_or(dim)) continue;
      TD_ASSIGN_OR_RETURN(squeezed, reshaper_.Split(squeezed, dim, {}, {}));
    }
    return squeezed;
  }

  absl::StatusOr<TensorDict> operator()(const UnsqueezeStep& step) {
    TD_ASSIGN_OR_RETURN(const int64_t dim, ResolveDim(step.dim, td_.batch_dims() + 1, td_));
    return reshaper_.Merge(td_, dim, 0);
  }

  absl::StatusOr<TensorDict> operator()(const NarrowStep& step) {
    return NarrowLeaves(td_, step.ranges);
  }

 private:
  absl::StatusOr<int64_t> Dim(int64_t dim) const { return ResolveDim(dim, td_.batch_dims(), td_); }

  const TensorDict& td_;
  const LeafFilter& wanted_;
  Reshaper reshaper_;
};

}  // namespace

absl::StatusOr<TensorDict> ApplyBatchStep(const TensorDict& td, const BatchStep& step,
                                          const LeafFilter& wanted) {
  TD_ASSIGN_OR_RETURN(TensorDict result,
                      CatchErrors([&] { return std::visit(StepRunner(td, wanted), step); }));
  // Cutting into parts adds levels of lazy stacks, which no entry has checked.
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_rank, result.batch_dims(), "dimensions"));
  TD_RETURN_IF_ERROR(CheckBatchSize(result.batch_size()));
  TD_RETURN_IF_ERROR(CheckDepth(DepthOf(result)));
  result.Unlock();
  return result;
}

absl::StatusOr<TensorDict> TensorDict::IndexAlong(int64_t dim, const RowIndex& index) const {
  return ApplyBatchStep(*this, AlongStep{dim, index});
}

absl::StatusOr<TensorDict> TensorDict::IndexPoints(
    std::vector<int64_t> dims, std::vector<std::vector<int64_t>> positions) const {
  return ApplyBatchStep(*this, PointsStep{std::move(dims), std::move(positions)});
}

absl::StatusOr<TensorDict> TensorDict::Reshape(Shape sizes) const {
  return ApplyBatchStep(*this, ReshapeStep{std::move(sizes)});
}

absl::StatusOr<TensorDict> TensorDict::Flatten(int64_t start_dim, int64_t end_dim) const {
  return ApplyBatchStep(*this, FlattenStep{start_dim, end_dim});
}

absl::StatusOr<TensorDict> TensorDict::Unflatten(int64_t dim, Shape sizes) const {
  return ApplyBatchStep(*this, UnflattenStep{dim, std::move(sizes)});
}

absl::StatusOr<TensorDict> TensorDict::Squeeze(std::optional<int64_t> dim) const {
  return ApplyBatchStep(*this, SqueezeStep{dim});
}

absl::StatusOr<TensorDict> TensorDict::Unsqueeze(int64_t dim) const {
  return ApplyBatchStep(*this, UnsqueezeStep{dim});
}

absl::StatusOr<TensorDict> TensorDict::Narrow(std::vector<NarrowRange> ranges) const {
  return ApplyBatchStep(*this, NarrowStep{std::move(ranges)});
}

}  // namespace tdserve
