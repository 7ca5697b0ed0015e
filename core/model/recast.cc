#include "core/model/recast.h"

#include <algorithm>
#include <cmath>

#include <ATen/ops/real.h>

#include "core/base/shape.h"

namespace tdserve {
namespace {

using Tag = NonTensorValue::Tag;

// The lists and maps around its innermost value.
int64_t LevelsOf(const NonTensorValue& value) {
  int64_t levels = 0;
  if (const auto* list = value.get_if<NonTensorValue::List>()) {
    for (const NonTensorValue& item : *list) levels = std::max(levels, 1 + LevelsOf(item));
  } else if (const auto* map = value.get_if<NonTensorValue::Map>()) {
    for (const auto& [key, item] : *map) levels = std::max(levels, 1 + LevelsOf(item));
  }
  return levels;
}

// Turns row-major `values` of `shape` into a stack of its first `dims` dimensions.
absl::StatusOr<NonTensor> Fold(std::vector<NonTensorValue> values, Shape shape, size_t dims) {
  while (shape.size() > dims) {
    const int64_t width = shape.back();
    shape.pop_back();
    TD_ASSIGN_OR_RETURN(const int64_t count, CountNonTensorValues(shape));
    std::vector<NonTensorValue> lists;
    lists.reserve(count);
    for (auto next = std::make_move_iterator(values.begin()); std::ssize(lists) < count;
         next += width) {
      lists.emplace_back(NonTensorValue::List(next, next + width));
    }
    values = std::move(lists);
  }
  // Deeper values could be kept, but never sent or saved.
  for (const NonTensorValue& value : values)
    TD_RETURN_IF_ERROR(CheckNonTensorLevel(LevelsOf(value)));
  return NonTensor::Stack(std::move(values), std::move(shape));
}

absl::StatusOr<at::Tensor> CastOnHost(const at::Tensor& tensor, c10::ScalarType dtype) {
  TD_ASSIGN_OR_RETURN(const at::Tensor cast, Allocate(tensor.sizes(), dtype, at::kCPU));
  return cast.copy_(tensor);
}

template <typename Number>
absl::Status AddNumbers(const at::Tensor& tensor, std::vector<NonTensorValue>& values) {
  TD_ASSIGN_OR_RETURN(const at::Tensor numbers,
                      CastOnHost(tensor, c10::CppTypeToScalarType<Number>()));
  for (const Number number : absl::MakeSpan(numbers.const_data_ptr<Number>(), numbers.numel()))
    values.emplace_back(number);
  return absl::OkStatus();
}

// The plain host `tensor` as a stack of its first `dims` dimensions.
absl::StatusOr<NonTensor> ListsOf(const at::Tensor& tensor, int64_t dims, ListItems items) {
  const c10::IntArrayRef outer = tensor.sizes().slice(0, tensor.dim() - items.dims);
  TD_ASSIGN_OR_RETURN(const int64_t count, CountNonTensorValues(outer));
  std::vector<NonTensorValue> values;
  values.reserve(count);
  if (items.tag == Tag::kNone) {
    TD_RETURN_IF_ERROR(tensor.scalar_type() == at::kBool ? AddNumbers<bool>(tensor, values)
                       : tensor.is_floating_point()      ? AddNumbers<double>(tensor, values)
                                                         : AddNumbers<int64_t>(tensor, values));
    return Fold(std::move(values), outer.vec(), dims);
  }
  const c10::IntArrayRef sizes = tensor.sizes().slice(outer.size());
  const size_t width = c10::multiply_integers(sizes) * tensor.itemsize();
  const auto* bytes = static_cast<const char*>(tensor.const_data_ptr());
  const auto item = [&](int64_t index) {
    return NonTensorValue(
        items.tag,
        NonTensorValue::Map{
            {"dtype", std::string(DtypeName(tensor.scalar_type()))},
            {"shape", NonTensorValue::List(sizes.begin(), sizes.end())},
            {"data", NonTensorValue::Bytes{std::string(bytes + (index * width), width)}}});
  };
  if (count > 0)
    TD_RETURN_IF_ERROR(CheckMetadataRoom(CopiedBytes(NonTensor::Shared(item(0)), 0, count)));
  for (int64_t index = 0; index < count; ++index) values.push_back(item(index));
  return Fold(std::move(values), outer.vec(), dims);
}

}  // namespace

absl::StatusOr<NonTensor> FoldIntoLists(const NonTensor& data, size_t dims) {
  const c10::IntArrayRef shape = data.batch_size();
  if (dims == shape.size() || !data.is_stack())
    return NonTensorAccess::Part(data, 0, shape.slice(0, dims).vec(), data.is_stack());
  TD_RETURN_IF_ERROR(CheckMetadataRoom(CopiedBytes(data, 0, std::ssize(data.values()))));
  return Fold({data.values().begin(), data.values().end()}, shape.vec(), dims);
}

Shape TightShapeOf(const Value& leaf) {
  const auto* jagged = leaf.get_if<JaggedTensor>();
  if (jagged == nullptr || jagged->size() == 0) return ShapeOf(leaf);
  const c10::IntArrayRef offsets = HostValues(jagged->offsets());
  const auto is_other_length = [&](int64_t start, int64_t end) {
    return end - start != offsets[1];
  };
  if (std::ranges::adjacent_find(offsets, is_other_length) != offsets.end()) return jagged->shape();
  return WithSize(jagged->shape(), jagged->ragged_dim(), offsets[1]);
}

absl::StatusOr<Value> WithRaggedDim(const Value& leaf, std::optional<int64_t> ragged_dim) {
  at::Tensor dense = DataOf(leaf);
  if (const auto* jagged = leaf.get_if<JaggedTensor>()) {
    if (ragged_dim == jagged->ragged_dim()) return leaf;
    const int64_t length = TightShapeOf(leaf)[jagged->ragged_dim()];
    dense = dense.unflatten(0, {jagged->size(), length}).movedim(1, jagged->ragged_dim());
  }
  if (!ragged_dim) return dense;
  dense = dense.movedim(*ragged_dim, 1);
  if (!IsPlain(dense)) {
    TD_ASSIGN_OR_RETURN(dense, CopyTo(dense, dense.device()));
  }
  TD_ASSIGN_OR_RETURN(at::Tensor offsets, Allocate({dense.size(0) + 1}, at::kLong, at::kCPU));
  for (int64_t row = 0; row <= dense.size(0); ++row)
    offsets.mutable_data_ptr<int64_t>()[row] = row * dense.size(1);
  return JaggedAccess::Make(dense.flatten(0, 1), std::move(offsets), *ragged_dim);
}

absl::StatusOr<Value> CastIfLossless(const Value& leaf, c10::ScalarType dtype) {
  const at::Tensor& data = DataOf(leaf);
  if (data.scalar_type() == dtype) return leaf;
  // libtorch cannot cast the one, and warns about the other.
  if (dtype == at::kFloat4_e2m1fn_x2 || data.scalar_type() == at::kFloat4_e2m1fn_x2 ||
      (data.is_complex() && !c10::isComplexType(dtype))) {
    return Value();
  }
  // On the host, which has kernels for every dtype. What was a plain list is not large.
  TD_ASSIGN_OR_RETURN(const at::Tensor given, CopyTo(data, at::kCPU));
  TD_ASSIGN_OR_RETURN(const at::Tensor cast, CastOnHost(given, dtype));
  // The way back shows digits that were lost. It does not show an integer that has wrapped around,
  // which the comparison in a wider type does.
  const bool was_made_complex = cast.is_complex() && !given.is_complex();
  TD_ASSIGN_OR_RETURN(const at::Tensor back,
                      CastOnHost(was_made_complex ? at::real(cast) : cast, given.scalar_type()));
  TD_ASSIGN_OR_RETURN(const at::Tensor before, CastOnHost(given, at::kComplexDouble));
  TD_ASSIGN_OR_RETURN(const at::Tensor after, CastOnHost(cast, at::kComplexDouble));
  const bool is_integral = c10::isIntegralType(given.scalar_type(), /*includeBool=*/true);
  if (is_integral && !AsBits(back).equal(AsBits(given))) return Value();
  const auto numbers = [](const at::Tensor& wide) {
    return absl::MakeSpan(static_cast<const double*>(wide.const_data_ptr()), 2 * wide.numel());
  };
  const auto agree = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  if (!std::ranges::equal(numbers(before), numbers(after), agree)) return Value();
  if (data.is_cpu()) return WithData(leaf, cast);
  TD_ASSIGN_OR_RETURN(at::Tensor moved, CopyTo(cast, data.device()));
  return WithData(leaf, std::move(moved));
}

absl::StatusOr<Value> AsNonTensors(const Value& leaf, int64_t dims, ListItems items) {
  const Shape shape = ShapeOf(leaf);
  if (items.tag != Tag::kTensor && items.tag != Tag::kArray) items = {};
  const c10::ScalarType dtype = DataOf(leaf).scalar_type();
  const bool are_plain_numbers =
      !c10::isComplexType(dtype) && dtype != at::kUInt64 && dtype != at::kFloat4_e2m1fn_x2;
  if (items.dims < 0 || items.dims > std::ssize(shape) - dims ||
      (items.tag == Tag::kNone && !are_plain_numbers)) {
    return Value();
  }
  TD_ASSIGN_OR_RETURN(const at::Tensor on_host, CopyTo(DataOf(leaf), at::kCPU));
  if (leaf.kind() == Kind::kTensor) return ListsOf(on_host, dims, items);

  const Shape batch_size(shape.begin(), shape.begin() + dims);
  TD_RETURN_IF_ERROR(CountNonTensorValues(batch_size).status());
  const JaggedTensor rows = WithData(leaf, on_host).get<JaggedTensor>();
  std::vector<NonTensorValue> values;
  double bytes = 0;
  for (int64_t row = 0; row < rows.size(); ++row) {
    TD_ASSIGN_OR_RETURN(const at::Tensor plain, CopyTo(rows[row], at::kCPU));
    TD_ASSIGN_OR_RETURN(const NonTensor part, ListsOf(plain, dims - 1, items));
    TD_RETURN_IF_ERROR(CheckMetadataRoom(bytes += CopiedBytes(part, 0, std::ssize(part.values()))));
    values.insert(values.end(), part.values().begin(), part.values().end());
  }
  return NonTensor::Stack(std::move(values), batch_size);
}

}  // namespace tdserve
