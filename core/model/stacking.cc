#include "core/model/stacking.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include <ATen/ops/scalar_tensor.h>
#include <absl/strings/str_format.h>

#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/device/bulk_copy.h"
#include "core/model/recast.h"

namespace tdserve {
namespace {

constexpr std::string_view kRaggedHint = "; get them as a list, a padded tensor or a nested tensor";

absl::Status CheckOneDtype(const Found& found) {
  const c10::ScalarType dtype = DataOf(found.first()).scalar_type();
  c10::ScalarType other = dtype;
  found.ForEachEntry([&](const Value& entry) {
    if (DataOf(entry).scalar_type() != dtype) other = DataOf(entry).scalar_type();
  });
  if (other == dtype) return absl::OkStatus();
  return Error(Reason::kIncompatible, "the members' dtypes differ: ", DtypeName(dtype), " and ",
               DtypeName(other));
}

absl::StatusOr<Shape> StackedShape(const Found& found) {
  if (found.entry != nullptr) {
    if (found.entry->kind() != Kind::kJaggedTensor) return ShapeOf(*found.entry);
    return Error(Reason::kIncompatible, "cannot stack the members' jagged tensors", kRaggedHint);
  }
  TD_ASSIGN_OR_RETURN(Shape shape, StackedShape(found.members.front()));
  for (const Found& member : absl::MakeSpan(found.members).subspan(1)) {
    TD_ASSIGN_OR_RETURN(const Shape other, StackedShape(member));
    if (other != shape) {
      return Error(Reason::kIncompatible, "cannot stack members of shapes ", FormatShape(shape),
                   " and ", FormatShape(other), kRaggedHint);
    }
  }
  return Inserted(std::move(shape), found.stack->stack_dim(), std::ssize(found.members));
}

// Calls `place(entry, its part of the result)`.
template <typename Place>
void ForEachStacked(const Found& found, const Region& whole, const Place& place) {
  if (found.entry != nullptr) return place(*found.entry, whole);
  for (int64_t i = 0; i < std::ssize(found.members); ++i) {
    ForEachStacked(found.members[i], whole.Select(found.stack->stack_dim(), i), place);
  }
}

// Copies members that are not of the result's dtype, converting all of one dtype at once.
absl::Status AddConverted(const std::vector<std::pair<at::Tensor, Region>>& pieces,
                          const at::Tensor& result, BulkCopy& into_result) {
  const at::Tensor& first = pieces.front().first;
  const Shape shape = Inserted(first.sizes().vec(), 0, std::ssize(pieces));
  TD_ASSIGN_OR_RETURN(const at::Tensor joined,
                      Allocate(shape, first.scalar_type(), result.device()));
  TD_ASSIGN_OR_RETURN(const at::Tensor converted,
                      Allocate(shape, result.scalar_type(), result.device()));
  const Region whole = Region::Of(joined);
  BulkCopy join(joined);
  for (int64_t i = 0; i < shape[0]; ++i) join.Add(pieces[i].first, whole.Select(0, i));
  join.Flush();
  converted.copy_(joined);
  for (int64_t i = 0; i < shape[0]; ++i) {
    into_result.Add(converted, whole.Select(0, i), pieces[i].second);
  }
  return absl::OkStatus();
}

absl::StatusOr<Value> StackTensors(const Found& found) {
  TD_ASSIGN_OR_RETURN(const Shape shape, StackedShape(found));
  c10::ScalarType dtype = DataOf(found.first()).scalar_type();
  try {
    found.ForEachEntry(
        [&](const Value& entry) { dtype = c10::promoteTypes(dtype, DataOf(entry).scalar_type()); });
  } catch (const c10::Error&) {
    return CheckOneDtype(found);
  }
  TD_ASSIGN_OR_RETURN(at::Tensor result, Allocate(shape, dtype, DataOf(found.first()).device()));
  BulkCopy copy(result);
  std::map<std::pair<c10::ScalarType, Shape>, std::vector<std::pair<at::Tensor, Region>>> others;
  ForEachStacked(found, Region::Of(result), [&](const Value& entry, const Region& to) {
    const at::Tensor& tensor = DataOf(entry);
    if (tensor.scalar_type() == dtype) return copy.Add(tensor, to);
    others[{tensor.scalar_type(), tensor.sizes().vec()}].emplace_back(tensor, to);
  });
  for (const auto& [form, pieces] : others) TD_RETURN_IF_ERROR(AddConverted(pieces, result, copy));
  copy.Flush();
  return result;
}

absl::StatusOr<Value> StackNonTensors(const Found& found);

// For members of different shapes, such as chats. Their values become lists from the first
// dimension on in which they differ.
absl::StatusOr<Value> StackAsLists(const Found& found) {
  Value::List parts;
  size_t dims = SIZE_MAX;
  for (const Found& member : found.members) {
    TD_ASSIGN_OR_RETURN(parts.emplace_back(), Materialize(member));
    dims = std::min(dims, CountCommonDims(ShapeOf(parts.front()), ShapeOf(parts.back())));
  }
  // If they differ before the stack's own dimension, the members can only come first.
  const TensorDict stacked_by_row;
  // So they do if each has just one value.
  const bool are_single = std::ranges::all_of(
      parts, [](const Value& part) { return part.kind() == Kind::kNonTensorData; });
  const bool keeps_place = !are_single && std::cmp_less_equal(found.stack->stack_dim(), dims);
  Found folded{.stack = keeps_place ? found.stack : &stacked_by_row};
  for (Value& part : parts) {
    TD_ASSIGN_OR_RETURN(part, FoldIntoLists(part.get<NonTensor>(), keeps_place ? dims : 0));
    folded.members.push_back({.entry = &part});
  }
  return StackNonTensors(folded);
}

absl::StatusOr<Value> StackNonTensors(const Found& found) {
  absl::StatusOr<Shape> shape = StackedShape(found);
  if (!shape.ok()) return StackAsLists(found);
  std::vector<NonTensorValue> values;
  double bytes = 0;
  TD_ASSIGN_OR_RETURN(const int64_t count, CountNonTensorValues(*shape));
  found.ForEachEntry([&](const Value& entry) {
    bytes += CopiedBytes(entry.get<NonTensor>(), 0, c10::multiply_integers(ShapeOf(entry)));
  });
  TD_RETURN_IF_ERROR(CheckMetadataRoom(bytes));
  values.resize(count);
  ForEachStacked(found, Region::Contiguous(*shape), [&](const Value& entry, const Region& to) {
    const int64_t elements = c10::multiply_integers(to.sizes);
    for (int64_t element = 0; element < elements; ++element) {
      values[to.OffsetOf(element, std::ssize(to.sizes))] = entry.get<NonTensor>()[element];
    }
  });
  return NonTensor::Stack(std::move(values), *std::move(shape));
}

std::vector<at::Tensor> RowsOf(const JaggedTensor& jagged) {
  const at::Tensor values = jagged.values();
  const c10::IntArrayRef offsets = HostValues(jagged.offsets());
  std::vector<at::Tensor> rows;
  rows.reserve(jagged.size());
  for (int64_t row = 0; row < jagged.size(); ++row) {
    rows.push_back(values.slice(jagged.ragged_dim() - 1, offsets[row], offsets[row + 1]));
  }
  return rows;
}

Value AsList(const Found& found) {
  if (found.entry != nullptr) {
    const auto* jagged = found.entry->get_if<JaggedTensor>();
    if (jagged == nullptr) return *found.entry;
    const std::vector<at::Tensor> rows = RowsOf(*jagged);
    return Value(Value::List(rows.begin(), rows.end()));
  }
  Value::List list;
  list.reserve(found.members.size());
  for (const Found& member : found.members) list.push_back(AsList(member));
  return Value(std::move(list));
}

absl::StatusOr<at::DimVector> PaddedShape(const Found& found) {
  if (found.entry != nullptr) {
    const auto* jagged = found.entry->get_if<JaggedTensor>();
    if (jagged == nullptr) return at::DimVector(found.entry->get<at::Tensor>().sizes());
    at::DimVector shape(jagged->shape());
    const c10::IntArrayRef offsets = HostValues(jagged->offsets());
    int64_t longest = 0;
    for (int64_t row = 0; row < jagged->size(); ++row) {
      longest = std::max(longest, offsets[row + 1] - offsets[row]);
    }
    shape[jagged->ragged_dim()] = longest;
    return shape;
  }
  TD_ASSIGN_OR_RETURN(at::DimVector shape, PaddedShape(found.members.front()));
  for (const Found& member : absl::MakeSpan(found.members).subspan(1)) {
    TD_ASSIGN_OR_RETURN(const at::DimVector other, PaddedShape(member));
    if (other.size() != shape.size()) {
      return Error(Reason::kIncompatible, "cannot pad members of ranks ", shape.size(), " and ",
                   other.size());
    }
    for (size_t dim = 0; dim < shape.size(); ++dim) shape[dim] = std::max(shape[dim], other[dim]);
  }
  return Inserted(std::move(shape), 0, std::ssize(found.members));
}

// Where the `index`th of `count` items goes along the first dimension of `slot`.
Region SlotOf(const Region& slot, int64_t index, int64_t count, PaddingSide side) {
  return slot.Select(0, side == PaddingSide::kLeft ? slot.sizes[0] - count + index : index);
}

// The part of `slot` that data of `sizes` fills.
Region Filled(Region slot, c10::IntArrayRef sizes, PaddingSide side) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (side == PaddingSide::kLeft)
      slot.offset += (slot.sizes[dim] - sizes[dim]) * slot.strides[dim];
    slot.sizes[dim] = sizes[dim];
  }
  return slot;
}

void AddPadded(const Found& found, const Region& slot, PaddingSide side, BulkCopy& copy) {
  for (int64_t i = 0; i < std::ssize(found.members); ++i) {
    AddPadded(found.members[i], SlotOf(slot, i, std::ssize(found.members), side), side, copy);
  }
  if (found.entry == nullptr) return;
  const at::Tensor& data = DataOf(*found.entry);
  const auto* jagged = found.entry->get_if<JaggedTensor>();
  if (jagged == nullptr) return copy.Add(data, Filled(slot, data.sizes(), side));
  const c10::IntArrayRef offsets = HostValues(jagged->offsets());
  const int64_t dim = jagged->ragged_dim() - 1;
  const Region values = Region::Of(data).MoveDim(0, dim);
  for (int64_t row = 0; row < jagged->size(); ++row) {
    const Region from = values.Narrow(dim, offsets[row], offsets[row + 1] - offsets[row]);
    copy.Add(data, from, Filled(SlotOf(slot, row, jagged->size(), side), from.sizes, side));
  }
}

// `bytes` adds up what the copies take.
absl::Status AddPadded(const Found& found, const Region& slot, PaddingSide side,
                       std::vector<NonTensorValue>& values, double& bytes) {
  const int64_t count = std::ssize(found.members);
  for (int64_t i = 0; i < count; ++i) {
    TD_RETURN_IF_ERROR(
        AddPadded(found.members[i], SlotOf(slot, i, count, side), side, values, bytes));
  }
  if (found.entry == nullptr) return absl::OkStatus();
  TD_ASSIGN_OR_RETURN(const NonTensor data,
                      FoldIntoLists(found.entry->get<NonTensor>(), slot.sizes.size()));
  const Region to = data.is_stack() ? Filled(slot, data.batch_size(), side) : slot;
  const int64_t elements = c10::multiply_integers(to.sizes);
  TD_RETURN_IF_ERROR(CheckMetadataRoom(bytes += CopiedBytes(data, 0, elements)));
  for (int64_t i = 0; i < elements; ++i) values[to.OffsetOf(i, std::ssize(to.sizes))] = data[i];
  return absl::OkStatus();
}

// `value` as a host scalar of `dtype`.
absl::StatusOr<at::Tensor> PaddingScalar(double value, c10::ScalarType dtype) {
  // torch cannot make a 4-bit number, but zero has no bits set.
  if (dtype == at::kFloat4_e2m1fn_x2 && value == 0) return at::scalar_tensor(0, at::kByte);
  // torch lets some integers wrap around, and skips the check for small floats.
  const bool is_integer = c10::isIntegralType(dtype, /*includeBool=*/false);
  const int value_bits =
      (8 * static_cast<int>(c10::elementSize(dtype))) - (c10::isSignedType(dtype) ? 1 : 0);
  const bool wraps = (!c10::isSignedType(dtype) && dtype != at::kBool && value < 0) ||
                     (is_integer && value >= std::ldexp(1.0, value_bits));
  try {
    at::Tensor scalar = at::scalar_tensor(value, dtype);
    const bool overflows = c10::isFloatingType(dtype) && std::isfinite(value) &&
                           !std::isfinite(scalar.to(at::kDouble).item<double>());
    if (!wraps && !overflows) return scalar;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): reported below.
  }
  return Error(Reason::kIncompatible, "padding value ", value, " does not fit ", DtypeName(dtype));
}

absl::StatusOr<Value> PadTensors(const Found& found, const PadOptions& padding) {
  TD_ASSIGN_OR_RETURN(const at::DimVector shape, PaddedShape(found));
  TD_RETURN_IF_ERROR(CheckOneDtype(found));
  const at::Tensor& first = DataOf(found.first());
  TD_ASSIGN_OR_RETURN(const at::Tensor scalar, PaddingScalar(padding.value, first.scalar_type()));
  TD_ASSIGN_OR_RETURN(at::Tensor result, Allocate(shape, first.scalar_type(), first.device()));
  AsBits(result).fill_(AsBits(scalar).item());
  BulkCopy copy(result);
  AddPadded(found, Region::Of(result), padding.side, copy);
  copy.Flush();
  return result;
}

absl::Status CheckNestable(const std::vector<at::Tensor>& rows) {
  for (const at::Tensor& row : rows) {
    TD_RETURN_IF_ERROR(CheckTensor(row));
    if (row.dim() != rows[0].dim() || row.scalar_type() != rows[0].scalar_type()) {
      return Error(Reason::kIncompatible, "a nested tensor needs one rank and one dtype, got ",
                   DtypeName(rows[0].scalar_type()), FormatShape(rows[0].sizes()), " and ",
                   DtypeName(row.scalar_type()), FormatShape(row.sizes()));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Value> NestTensors(const Found& found, GetAs as) {
  if (found.entry != nullptr) {
    if (as == GetAs::kJaggedTensor) return *found.entry;
    return StridedNestedTensor{RowsOf(found.entry->get<JaggedTensor>())};
  }
  std::vector<at::Tensor> rows;
  rows.reserve(found.members.size());
  for (const Found& member : found.members) {
    if (member.entry == nullptr || member.entry->kind() != Kind::kTensor) {
      return Error(Reason::kInvalidValue,
                   "a nested tensor has a single nested level, so it cannot hold a stack of "
                   "stacks or of jagged tensors");
    }
    rows.push_back(member.entry->get<at::Tensor>());
  }
  if (as == GetAs::kJaggedTensor) return JaggedTensor::FromRows(rows);
  TD_RETURN_IF_ERROR(CheckNestable(rows));
  return StridedNestedTensor{std::move(rows)};
}

void FillLengths(const Found& found, const Region& slot, PaddingSide side, int64_t* lengths) {
  const auto* jagged = found.entry != nullptr ? found.entry->get_if<JaggedTensor>() : nullptr;
  if (slot.sizes.empty()) {
    lengths[slot.offset] =
        found.entry != nullptr ? ShapeOf(*found.entry)[0] : std::ssize(found.members);
  } else if (jagged != nullptr) {
    const c10::IntArrayRef offsets = HostValues(jagged->offsets());
    for (int64_t row = 0; row < jagged->size(); ++row) {
      lengths[SlotOf(slot, row, jagged->size(), side).offset] = offsets[row + 1] - offsets[row];
    }
  } else if (found.entry != nullptr) {  // A dense member beside jagged or stacked ones.
    const c10::IntArrayRef sizes = DataOf(*found.entry).sizes();
    const Region filled = Filled(slot, sizes.slice(0, slot.sizes.size()), side);
    for (int64_t i = 0; i < c10::multiply_integers(filled.sizes); ++i) {
      lengths[filled.OffsetOf(i, std::ssize(filled.sizes))] = sizes[slot.sizes.size()];
    }
  }
  if (slot.sizes.empty()) return;
  for (int64_t i = 0; i < std::ssize(found.members); ++i) {
    FillLengths(found.members[i], SlotOf(slot, i, std::ssize(found.members), side), side, lengths);
  }
}

}  // namespace

absl::StatusOr<JaggedTensor> JaggedTensor::FromRows(const std::vector<at::Tensor>& rows) {
  TD_RETURN_IF_ERROR(CheckNestable(rows));
  if (rows.empty() || rows[0].dim() == 0) {
    return Error(Reason::kIncompatible, "a jagged tensor needs rows of at least one dimension");
  }
  Shape shape = rows[0].sizes().vec();
  for (const at::Tensor& row : rows) MergeShape(shape, row.sizes());
  if (std::ranges::count(shape, kRagged) > 1) {
    return Error(Reason::kIncompatible, "a jagged tensor's rows may differ in one dimension, got ",
                 FormatShape(shape), "; use the strided layout");
  }
  const int64_t dim = (std::ranges::find(shape, kRagged) - shape.begin()) % std::ssize(shape);
  std::vector<int64_t> offsets = {0};
  for (const at::Tensor& row : rows) offsets.push_back(offsets.back() + row.size(dim));
  TD_ASSIGN_OR_RETURN(at::Tensor packed, Allocate(Inserted(Erased(shape, dim), 0, offsets.back()),
                                                  rows[0].scalar_type(), rows[0].device()));
  return CatchErrors([&]() -> absl::StatusOr<JaggedTensor> {
    const Region values = Region::Of(packed).MoveDim(0, dim);
    BulkCopy copy(packed);
    for (size_t row = 0; row < rows.size(); ++row) {
      copy.Add(rows[row], values.Narrow(dim, offsets[row], rows[row].size(dim)));
    }
    copy.Flush();
    return JaggedAccess::Make(std::move(packed), HostTensor(offsets), dim + 1);
  });
}

absl::StatusOr<Value> Materialize(const Found& found, GetAs as, const PadOptions& padding) {
  if (found.entry != nullptr &&
      (as == GetAs::kStored || found.entry->kind() != Kind::kJaggedTensor)) {
    return *found.entry;
  }
  return CatchErrors([&]() -> absl::StatusOr<Value> {
    if (found.All(IsTensorDict)) return AsTensorDict(found);
    if (found.All(IsNonTensor)) return StackNonTensors(found);
    if (as == GetAs::kList) return AsList(found);
    if (!found.All(IsTensor)) {
      return Error(
          Reason::kIncompatible,
          "the members hold different kinds of entry, which only a get as a list can return");
    }
    if (as == GetAs::kStored) return StackTensors(found);
    return as == GetAs::kPaddedTensor ? PadTensors(found, padding) : NestTensors(found, as);
  });
}

absl::StatusOr<Value> PadNonTensors(const Found& found, const Shape& batch_size, PaddingSide side) {
  TD_ASSIGN_OR_RETURN(const int64_t count, CountNonTensorValues(batch_size));
  std::vector<NonTensorValue> values(count);
  double bytes = 0;
  TD_RETURN_IF_ERROR(AddPadded(found, Region::Contiguous(batch_size), side, values, bytes));
  return NonTensor::Stack(std::move(values), batch_size);
}

bool CanStack(const Found& found) {
  if (found.entry != nullptr) return true;
  if (found.All(IsTensorDict)) return AsTensorDict(found).ok();
  return (found.All(IsTensor) || found.All(IsNonTensor)) && StackedShape(found).ok();
}

absl::StatusOr<at::Tensor> LengthsOf(const Found& found, c10::IntArrayRef padded,
                                     PaddingSide side) {
  size_t levels = found.first().kind() == Kind::kJaggedTensor ? 1 : 0;
  for (const Found* level = &found; level->entry == nullptr; level = level->members.data())
    ++levels;
  if (levels == 0 || levels == padded.size()) return at::Tensor();
  TD_ASSIGN_OR_RETURN(at::Tensor lengths, Allocate(padded.slice(0, levels), at::kLong, at::kCPU));
  FillLengths(found, Region::Of(lengths.zero_()), side, lengths.mutable_data_ptr<int64_t>());
  return lengths;
}

}  // namespace tdserve
