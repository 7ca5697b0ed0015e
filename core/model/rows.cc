#include "core/model/rows.h"

#include <algorithm>
#include <cstring>

#include <ATen/ops/arange.h>
#include <ATen/ops/index_select.h>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/lookup.h"

namespace tdserve {
namespace {

// Up to here, one thread copies rows in less time than libtorch takes to wake its others.
constexpr size_t kMaxSerialBytes = size_t{1} << 20;

// Between plain tensors on the host.
void CopyRows(const at::Tensor& source, c10::IntArrayRef rows, const at::Tensor& target) {
  constexpr size_t kRowsAhead = 16;
  if (target.numel() == 0) return;
  const size_t width = target.nbytes() / rows.size();
  const auto* from = static_cast<const char*>(source.const_data_ptr());
  auto* to = static_cast<char*>(target.mutable_data_ptr());
  for (size_t i = 0; i < rows.size(); ++i) {
    const char* later = from + (rows[std::min(i + kRowsAhead, rows.size() - 1)] * width);
    __builtin_prefetch(later);
    __builtin_prefetch(later + width - 1);
    std::memcpy(to + (i * width), from + (rows[i] * width), width);
  }
}

std::string DescribeExtent(int64_t size, int64_t dim) {
  return dim == 0 ? absl::StrCat(size, " rows")
                  : absl::StrCat("dimension ", dim, " of size ", size);
}

absl::StatusOr<int64_t> ResolveRow(int64_t row, int64_t rows, int64_t dim = 0) {
  if (row >= -rows && row < rows) return row < 0 ? row + rows : row;
  return Error(Reason::kIndexOutOfRange, dim == 0 ? "row " : "position ", row,
               " is out of range for ", DescribeExtent(rows, dim));
}

absl::StatusOr<Rows> ResolveSlice(const Slice& slice, int64_t rows) {
  if (slice.step < 1) {
    return Error(Reason::kInvalidValue, "a slice's step must be positive, got ", slice.step);
  }
  const auto clamp = [&](int64_t bound) {
    return std::clamp<int64_t>(bound < 0 ? bound + rows : bound, 0, rows);
  };
  const int64_t start = clamp(slice.start.value_or(0));
  const int64_t stop = clamp(slice.stop.value_or(rows));
  const int64_t count = stop > start ? ((stop - start - 1) / slice.step) + 1 : 0;
  return Rows(Rows::Range{start, count, count > 1 ? slice.step : 1});
}

// Consecutive rows, sharing storage.
absl::StatusOr<Value> SliceLeaf(const Value& leaf, int64_t start, int64_t count) {
  if (const auto* data = leaf.get_if<NonTensor>()) {
    const int64_t width =
        data->is_stack() ? c10::multiply_integers(c10::IntArrayRef(data->batch_size()).slice(1))
                         : 0;
    return NonTensorAccess::Part(*data, start * width, WithRows(data->batch_size(), count),
                                 data->is_stack());
  }
  const auto& jagged = leaf.get<JaggedTensor>();
  const c10::IntArrayRef from = HostValues(jagged.offsets()).slice(start, count + 1);
  TD_ASSIGN_OR_RETURN(at::Tensor offsets, Allocate({count + 1}, at::kLong, at::kCPU));
  std::ranges::transform(from, offsets.mutable_data_ptr<int64_t>(),
                         [&](int64_t offset) { return offset - from.front(); });
  return JaggedAccess::Make(DataOf(leaf).narrow(0, from.front(), from.back() - from.front()),
                            std::move(offsets), jagged.ragged_dim());
}

Shape Emptied(Shape shape, int64_t dim) {
  std::ranges::replace(shape, kRagged, 0);
  return WithSize(std::move(shape), dim, 0);
}

// The dimension of a lazy stack's members that is the stack's `dim`, which is not its own.
int64_t MemberDim(const TensorDict& stack, int64_t dim) {
  return dim < stack.stack_dim() ? dim : dim - 1;
}

// Takes the same positions along one batch dimension of each entry.
class RowTaker {
 public:
  RowTaker(Rows& rows, const LeafFilter& wanted) : rows_(rows), wanted_(wanted) {}

  absl::StatusOr<TensorDict> Take(const TensorDict& td, int64_t dim) {
    if (!td.members().empty() && td.stack_dim() == dim) {
      if (rows_.size() == 0) return DenseAndEmpty(Restack(td, {td.members().front()}, dim), dim);
      std::vector<TensorDict> members;
      members.reserve(rows_.size());
      for (const int64_t row : rows_.OnHost()) members.push_back(td.members()[row]);
      return Restack(td, std::move(members), dim);
    }
    if (!td.members().empty()) {
      return MapMembers(td,
                        [&](const TensorDict& member) { return Take(member, MemberDim(td, dim)); });
    }
    Node node = HeaderOf(td);
    node.batch_size[dim] = rows_.size();
    TD_RETURN_IF_ERROR(CountElements(node.batch_size).status());
    for (const auto& [name, value] : EntriesOf(td).items()) {
      path_.push_back(name);
      TD_ASSIGN_OR_RETURN(Value taken, Take(value, dim));
      path_.pop_back();
      node.entries.Put(name, std::move(taken));
    }
    return Access::Make(std::move(node));
  }

  absl::StatusOr<Value> Take(const Value& entry, int64_t dim) {
    if (const auto* td = entry.get_if<TensorDict>()) return Take(*td, dim);
    const bool wanted = !wanted_ || wanted_(path_);
    if (const auto* tensor = entry.get_if<at::Tensor>()) return Take(*tensor, dim, wanted);
    if (dim > 0) {
      const auto* jagged = entry.get_if<JaggedTensor>();
      if (jagged == nullptr) return TakeInEachRow(entry.get<NonTensor>(), dim, wanted);
      TD_ASSIGN_OR_RETURN(at::Tensor packed, Take(DataOf(entry), dim, wanted));
      return JaggedAccess::Make(std::move(packed), jagged->offsets(), jagged->ragged_dim());
    }
    if (const auto& range = rows_.range(); range && range->step == 1)
      return SliceLeaf(entry, range->start, range->count);
    if (entry.kind() == Kind::kNonTensorData) return SliceLeaf(entry, 0, rows_.size());
    if (runs_.empty()) {
      for (const int64_t row : rows_.OnHost()) runs_.push_back({0, row, 1});
    }
    return JoinEntries({&entry}, runs_, {.wanted = [wanted](Path) { return wanted; }});
  }

 private:
  absl::StatusOr<at::Tensor> Take(const at::Tensor& tensor, int64_t dim, bool wanted) {
    if (wanted || rows_.range()) return TakeRows(tensor, rows_, dim);
    const Shape shape = WithSize(tensor.sizes().vec(), dim, rows_.size());
    TD_RETURN_IF_ERROR(CountElements(shape).status());
    return Placeholder(tensor, shape);
  }

  absl::StatusOr<Value> TakeInEachRow(const NonTensor& data, int64_t dim, bool wanted) {
    const c10::IntArrayRef sizes = data.batch_size();
    Shape shape = WithSize(sizes.vec(), dim, rows_.size());
    TD_ASSIGN_OR_RETURN(const int64_t count,
                        data.is_stack() ? CountNonTensorValues(shape) : CountElements(shape));
    if (!data.is_stack()) return NonTensorAccess::Part(data, 0, std::move(shape), false);
    std::vector<NonTensorValue> values(count);
    const int64_t width = c10::multiply_integers(sizes.slice(dim + 1));
    const c10::IntArrayRef positions = rows_.OnHost();
    double bytes = 0;
    for (int64_t run = 0; wanted && run * width < count; ++run) {
      const int64_t first =
          ((run / rows_.size() * sizes[dim]) + positions[run % rows_.size()]) * width;
      TD_RETURN_IF_ERROR(CheckMetadataRoom(bytes += CopiedBytes(data, first, width)));
      std::ranges::copy(data.values().subspan(first, width), values.begin() + (run * width));
    }
    return NonTensor::Stack(std::move(values), std::move(shape));
  }

  Rows& rows_;
  const LeafFilter& wanted_;
  std::vector<RowRun> runs_;
  std::vector<std::string> path_;
};

absl::StatusOr<Value> SelectNonTensor(const NonTensor& data, int64_t dim, int64_t index) {
  const c10::IntArrayRef shape = data.batch_size();
  Shape batch_size = Erased(data.batch_size(), dim);
  if (!data.is_stack()) return NonTensorAccess::Part(data, 0, std::move(batch_size), false);
  const int64_t outer = c10::multiply_integers(shape.slice(0, dim));
  const int64_t inner = c10::multiply_integers(shape.slice(dim + 1));
  if (outer == 1) return NonTensorAccess::Part(data, index * inner, std::move(batch_size), true);
  std::vector<NonTensorValue> values;
  for (int64_t block = 0; inner > 0 && block < outer; ++block) {
    const auto source = data.values().subspan(((block * shape[dim]) + index) * inner, inner);
    values.insert(values.end(), source.begin(), source.end());
  }
  return NonTensor::Stack(std::move(values), std::move(batch_size));
}

absl::StatusOr<TensorDict> SelectTensorDict(const TensorDict& td, int64_t dim, int64_t index) {
  const int64_t stack_dim = td.stack_dim();
  if (td.is_lazy_stack() && dim == stack_dim) return td.members()[index];
  Node node = HeaderOf(td);
  const int64_t new_stack_dim = dim < stack_dim ? stack_dim - 1 : stack_dim;
  for (const TensorDict& member : td.members()) {
    const int64_t member_dim = MemberDim(td, dim);
    TD_RETURN_IF_ERROR(ResolveRow(index, member.batch_size()[member_dim], dim).status());
    TD_ASSIGN_OR_RETURN(node.members.emplace_back(), SelectTensorDict(member, member_dim, index));
  }
  if (!node.members.empty()) return Restack(td, std::move(node.members), new_stack_dim);
  node.stack_dim = new_stack_dim;
  node.batch_size = Erased(std::move(node.batch_size), dim);
  if (!node.names.empty()) node.names = Erased(std::move(node.names), dim);
  for (const auto& [name, value] : EntriesOf(td).items()) {
    TD_ASSIGN_OR_RETURN(Value selected, SelectAlong(value, dim, index));
    node.entries.Put(name, std::move(selected));
  }
  return Access::Make(std::move(node));
}

}  // namespace

absl::StatusOr<RowIndex> RowIndex::FromTensor(const at::Tensor& index) {
  TD_RETURN_IF_ERROR(CheckTensor(index));
  const bool is_mask = index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
  if (!c10::isIntegralType(index.scalar_type(), /*includeBool=*/true) || index.dim() > 1 ||
      (is_mask && index.dim() == 0)) {
    return Error(Reason::kIndexOutOfRange, "cannot pick rows with a tensor of ",
                 DtypeName(index.scalar_type()), FormatShape(index.sizes()));
  }
  return CatchErrors([&]() -> absl::StatusOr<RowIndex> {
    const at::Tensor on_host = index.to(at::kCPU, at::kLong).contiguous();
    const c10::IntArrayRef values = HostValues(on_host);
    if (index.dim() == 0) return RowIndex(values[0]);
    return is_mask ? Mask(std::vector<bool>(values.begin(), values.end())) : Rows(values.vec());
  });
}

absl::StatusOr<Rows> Rows::Resolve(const RowIndex& index, int64_t rows, int64_t dim) {
  if (const auto* row = std::get_if<int64_t>(&index.variant())) {
    TD_ASSIGN_OR_RETURN(const int64_t start, ResolveRow(*row, rows, dim));
    return Rows(Range{start, 1, 1});
  }
  if (const auto* slice = std::get_if<Slice>(&index.variant())) return ResolveSlice(*slice, rows);
  std::vector<int64_t> list;
  if (const auto* mask = std::get_if<std::vector<bool>>(&index.variant())) {
    if (std::ssize(*mask) != rows) {
      return Error(Reason::kIndexOutOfRange, "a mask of ", mask->size(), " elements cannot index ",
                   DescribeExtent(rows, dim));
    }
    for (int64_t row = 0; row < rows; ++row) {
      if ((*mask)[row]) list.push_back(row);
    }
  } else {
    list = std::get<std::vector<int64_t>>(index.variant());
    for (int64_t& row : list) {
      TD_ASSIGN_OR_RETURN(row, ResolveRow(row, rows, dim));
    }
  }
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, std::ssize(list), "rows in an index"));
  return Rows(HostTensor(list));
}

at::Tensor Rows::On(c10::Device device) {
  for (const at::Tensor& list : lists_) {
    if (list.device() == device) return list;
  }
  if (!device.is_cpu()) on_accelerator_ = ScratchCharge::Take(size_ * 8, device).value();
  if (!range_) return lists_.emplace_back(lists_.front().to(device));
  // A range costs its caller nothing until here, however many rows it has.
  if (absl::Status status = CheckLimit(&Limits::max_index_rows, size_, "rows in an index");
      !status.ok())
    throw absl::BadStatusOrAccess(std::move(status));
  return lists_.emplace_back(at::arange(range_->start, range_->start + (size_ * range_->step),
                                        range_->step, at::TensorOptions(at::kLong).device(device)));
}

absl::StatusOr<at::Tensor> TakeRows(const at::Tensor& tensor, Rows& rows, int64_t dim) {
  if (const auto& range = rows.range()) {
    const int64_t stop = range->start + (range->count * range->step);
    const at::Tensor slice = tensor.slice(dim, range->start, stop, range->step);
    if (slice.requires_grad() || slice.is_conj() || slice.is_neg()) return slice;
    // Unlike torch's views, this does not hold its base, so a sole holder can be told by the count.
    return ViewOf(slice.storage(), slice.scalar_type(), slice.storage_offset(), slice.sizes(),
                  slice.strides());
  }
  TD_ASSIGN_OR_RETURN(at::Tensor gathered,
                      Allocate(WithSize(tensor.sizes().vec(), dim, rows.size()),
                               tensor.scalar_type(), tensor.device()));
  if (dim == 0 && tensor.is_cpu() && IsPlain(tensor) && gathered.nbytes() <= kMaxSerialBytes) {
    CopyRows(tensor, rows.OnHost(), gathered);
  } else if (gathered.numel() > 0) {
    at::Tensor bits = AsBits(gathered);
    at::index_select_out(bits, AsBits(tensor), dim, rows.On(tensor.device()));
  }
  return gathered;
}

absl::StatusOr<TensorDict> TakeRows(const TensorDict& td, Rows& rows, const LeafFilter& wanted) {
  return CatchErrors([&] { return RowTaker(rows, wanted).Take(td, 0); });
}

absl::StatusOr<Value> SliceEntry(const Value& entry, int64_t start, int64_t count) {
  Rows rows(Rows::Range{start, count, 1});
  return CatchErrors([&] { return RowTaker(rows, {}).Take(entry, 0); });
}

absl::StatusOr<Value> SelectAlong(const Value& entry, int64_t dim, int64_t index) {
  if (const auto* tensor = entry.get_if<at::Tensor>()) return tensor->select(dim, index);
  if (const auto* data = entry.get_if<NonTensor>()) return SelectNonTensor(*data, dim, index);
  if (const auto* td = entry.get_if<TensorDict>()) return SelectTensorDict(*td, dim, index);
  const auto& jagged = entry.get<JaggedTensor>();
  if (dim == 0) return jagged[index];
  if (dim >= jagged.ragged_dim()) {
    return Error(Reason::kIncompatible, "cannot index a jagged tensor of shape ",
                 FormatShape(jagged.shape()), " along dimension ", dim);
  }
  return JaggedAccess::Make(JaggedAccess::Packed(jagged).select(dim, index), jagged.offsets(),
                            jagged.ragged_dim() - 1);
}

absl::StatusOr<TensorDict> IndexRows(const TensorDict& td, const RowIndex& index,
                                     const LeafFilter& wanted, int64_t dim) {
  if (td.batch_dims() == 0) {
    return Error(Reason::kIncompatible, "cannot index a tensordict without a batch dimension");
  }
  const bool one_row = std::holds_alternative<int64_t>(index.variant());
  if (td.batch_size()[dim] == kRagged) {
    std::vector<TensorDict> members;
    for (const TensorDict& member : td.members()) {
      absl::StatusOr<TensorDict> part = IndexRows(member, index, wanted, MemberDim(td, dim));
      if (!part.ok()) return WithContext(part.status(), absl::StrCat("member ", members.size()));
      members.push_back(*std::move(part));
    }
    return Restack(td, std::move(members),
                   td.stack_dim() - (one_row && dim < td.stack_dim() ? 1 : 0));
  }
  TD_ASSIGN_OR_RETURN(Rows rows, Rows::Resolve(index, td.batch_size()[dim], dim));
  return CatchErrors([&] {
    return one_row ? SelectTensorDict(td, dim, rows.OnHost()[0])
                   : RowTaker(rows, wanted).Take(td, dim);
  });
}

absl::StatusOr<TensorDict> DenseAndEmpty(const TensorDict& model, int64_t dim) {
  Node node{.batch_size = Emptied(model.batch_size(), dim), .device = model.device()};
  if (DimNames names = model.names(); names != DimNames(names.size())) node.names = names;
  for (const std::string& name : SharedNames(model)) {
    const std::optional<Found> found = Find(model, {&name, 1});
    if (!found) continue;
    const EntryInfo entry = InfoOf(*found);
    // Members whose entries differ in rank give no sizes at all.
    Shape shape = Emptied(entry.shape, dim);
    std::ranges::copy(node.batch_size, shape.begin());
    Value value;
    if (IsTensor(entry.kind)) {
      TD_ASSIGN_OR_RETURN(value, Allocate(shape, entry.dtype, entry.device));
    } else if (IsNonTensor(entry.kind)) {
      TD_ASSIGN_OR_RETURN(value, NonTensor::Stack({}, std::move(shape)));
    } else if (const absl::StatusOr<TensorDict> nested = AsTensorDict(*found); nested.ok()) {
      TD_ASSIGN_OR_RETURN(value, DenseAndEmpty(*nested, dim));
    } else {
      value = Access::Make({.batch_size = std::move(shape), .device = node.device});
    }
    node.entries.Put(name, std::move(value));
  }
  return Access::Make(std::move(node));
}

absl::StatusOr<TensorDict> TensorDict::Index(const RowIndex& index) const {
  return IndexRows(*this, index, {});
}

TensorDict TensorDict::RowRange(int64_t start, int64_t stop) const {
  return Index(Slice{start, stop}).value();
}

}  // namespace tdserve
