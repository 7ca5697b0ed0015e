// The kinds of leaf that are not plain tensors.

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include <ATen/EmptyTensor.h>
#include <absl/functional/overload.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/node.h"

namespace tdserve {
namespace {

// What malloc takes for a request: a header, and steps of 16.
size_t HeapBytes(size_t bytes) {
  return bytes == 0 ? 0 : std::max<size_t>((bytes + 23) / 16 * 16, 32);
}

// A short string lies inside its object.
size_t HeapBytes(const std::string& text) {
  return text.size() < 16 ? 0 : HeapBytes(text.size() + 1);
}

// The memory of a copy of `value`.
size_t BytesOf(const NonTensorValue& value) {
  size_t bytes = sizeof(value);
  if (const auto* text = value.get_if<std::string>()) bytes += HeapBytes(*text);
  if (const auto* raw = value.get_if<NonTensorValue::Bytes>()) bytes += HeapBytes(raw->data);
  if (const auto* list = value.get_if<NonTensorValue::List>()) {
    bytes += HeapBytes(list->size() * sizeof(value));
    for (const NonTensorValue& item : *list) bytes += BytesOf(item) - sizeof(item);
  }
  if (const auto* map = value.get_if<NonTensorValue::Map>()) {
    bytes += HeapBytes(map->size() * sizeof(NonTensorValue::Map::value_type));
    for (const auto& [key, item] : *map) bytes += HeapBytes(key) + BytesOf(item) - sizeof(item);
  }
  return bytes;
}

// The deleter of a NonTensor's values, which it holds. That lets std::get_deleter find their
// charge.
struct ValueOwner {
  void operator()(const NonTensorValue* /*first*/) const {}

  std::vector<NonTensorValue> values;
  MetadataCharge charge;
};

bool AreSame(const NonTensorValue& a, const NonTensorValue& b) {
  if (a.variant().index() != b.variant().index() || a.tag() != b.tag()) return false;
  if (const auto* number = a.get_if<double>())
    return std::bit_cast<uint64_t>(*number) == std::bit_cast<uint64_t>(*b.get_if<double>());
  if (const auto* list = a.get_if<NonTensorValue::List>())
    return std::ranges::equal(*list, *b.get_if<NonTensorValue::List>(), AreSame);
  const auto* map = a.get_if<NonTensorValue::Map>();
  if (map == nullptr) return a == b;
  return std::ranges::equal(*map, *b.get_if<NonTensorValue::Map>(),
                            [](const auto& x, const auto& y) {
                              return x.first == y.first && AreSame(x.second, y.second);
                            });
}

}  // namespace

absl::Status CheckNonTensorLevel(int64_t level) {
  // Stock protobuf parsers stop at 100 nested messages, and each level takes two.
  constexpr int kMaxLevels = 30;
  if (level <= kMaxLevels) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, "non-tensor data nests more than ", kMaxLevels, " deep");
}

bool IsOneSharedValue(const Value& a, const Value& b) {
  const auto* first = a.get_if<NonTensor>();
  const auto* second = b.get_if<NonTensor>();
  return first != nullptr && second != nullptr && !first->is_stack() && !second->is_stack() &&
         AreSame((*first)[0], (*second)[0]);
}

double CopiedBytes(const NonTensor& data, int64_t first, int64_t count) {
  if (!data.is_stack()) return static_cast<double>(BytesOf(data[0])) * static_cast<double>(count);
  size_t bytes = 0;
  for (const NonTensorValue& value : data.values().subspan(first, count)) bytes += BytesOf(value);
  return static_cast<double>(bytes);
}

absl::Status CheckTensor(const at::Tensor& tensor) {
  if (!tensor.defined()) return Error(Reason::kWrongType, "the tensor is undefined");
  if (tensor.is_nested() || tensor.layout() != at::kStrided || tensor.is_meta() ||
      !tensor.has_storage()) {
    return Error(Reason::kWrongType,
                 "expected a dense tensor with data, not a sparse, nested or meta tensor");
  }
  if (DtypeName(tensor.scalar_type()).empty()) {
    return Error(Reason::kWrongType, "dtype ", c10::toString(tensor.scalar_type()),
                 " is not supported");
  }
  TD_ASSIGN_OR_RETURN(const int64_t elements, CountElements(tensor.sizes()));
  // Autograd's zero gradients have no memory, and FSDP frees or shrinks that of its parameters.
  if (elements > 0 &&
      (tensor._is_zerotensor() || tensor.storage().data() == nullptr ||
       tensor.storage().nbytes() <
           at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                            tensor.storage_offset()))) {
    return Error(Reason::kWrongType, "the tensor of shape ", FormatShape(tensor.sizes()),
                 " has no memory behind it");
  }
  return absl::OkStatus();
}

bool NonTensorValue::operator==(const NonTensorValue& other) const {
  return tag_ == other.tag_ && data_ == other.data_;
}

std::string NonTensorValue::ToString() const {
  const auto append_value = [](std::string* out, const NonTensorValue& value) {
    *out += value.ToString();
  };
  const auto append_item = [](std::string* out, const Map::value_type& item) {
    absl::StrAppend(out, Quote(item.first), ": ", item.second.ToString());
  };
  return std::visit(absl::Overload{
                        [](std::monostate) { return std::string("None"); },
                        [](bool value) { return std::string(value ? "True" : "False"); },
                        [](int64_t value) { return absl::StrCat(value); },
                        [](double value) {
                          std::array<char, 32> digits{};
                          return std::string(
                              digits.data(),
                              std::to_chars(digits.begin(), digits.end(), value).ptr);
                        },
                        [](const std::string& text) { return Quote(text); },
                        [](const Bytes& bytes) {
                          return absl::StrCat("b\"", absl::CHexEscape(bytes.data), "\"");
                        },
                        [&](const List& list) {
                          return absl::StrCat("[", absl::StrJoin(list, ", ", append_value), "]");
                        },
                        [&](const Map& map) {
                          return absl::StrCat("{", absl::StrJoin(map, ", ", append_item), "}");
                        },
                    },
                    data_);
}

NonTensor NonTensor::Shared(NonTensorValue value, Shape batch_size) {
  std::vector<NonTensorValue> one;
  one.push_back(std::move(value));
  return NonTensorAccess::Part(Stack(std::move(one)), 0, std::move(batch_size), /*is_stack=*/false);
}

NonTensor NonTensor::Stack(std::vector<NonTensorValue> values) {
  ValueOwner owner{std::move(values)};
  size_t bytes = 0;
  for (const NonTensorValue& value : owner.values) bytes += BytesOf(value);
  owner.charge.Add(static_cast<int64_t>(bytes));
  NonTensor stack;
  stack.count_ = owner.values.size();
  stack.batch_size_ = {std::ssize(owner.values)};
  stack.is_stack_ = true;
  const NonTensorValue* first = owner.values.data();
  stack.values_ = {first, std::move(owner)};
  return stack;
}

absl::StatusOr<NonTensor> NonTensor::Stack(std::vector<NonTensorValue> values, Shape batch_size) {
  TD_ASSIGN_OR_RETURN(const int64_t elements, CountElements(batch_size));
  if (elements != std::ssize(values)) {
    return Error(Reason::kIncompatible, "batch size ", FormatShape(batch_size), " needs ", elements,
                 " non-tensor values, got ", values.size());
  }
  return NonTensorAccess::Part(Stack(std::move(values)), 0, std::move(batch_size), true);
}

NonTensor NonTensorAccess::Part(const NonTensor& source, int64_t first, Shape batch_size,
                                bool is_stack) {
  NonTensor part;
  part.values_ = {source.values_, source.values_.get() + first};
  part.is_stack_ = is_stack && !batch_size.empty();
  part.count_ = part.is_stack_ ? c10::multiply_integers(batch_size) : 1;
  part.batch_size_ = std::move(batch_size);
  return part;
}

void NonTensorAccess::Overwrite(const NonTensor& target, int64_t first, const NonTensor& source) {
  ValueOwner& owner = *std::get_deleter<ValueOwner>(target.values_);
  const int64_t count = c10::multiply_integers(source.batch_size());
  owner.charge.Add(
      static_cast<int64_t>(CopiedBytes(source, 0, count) - CopiedBytes(target, first, count)));
  for (int64_t i = 0; i < count; ++i) owner.values[first + i] = source[i];
}

absl::Status CheckOffsets(c10::IntArrayRef offsets, int64_t total) {
  if (offsets.empty() || offsets.front() != 0 || offsets.back() != total ||
      !std::ranges::is_sorted(offsets)) {
    return Error(Reason::kIncompatible, "a jagged tensor's offsets must rise from 0 to ", total,
                 ", the length of its values");
  }
  return absl::OkStatus();
}

JaggedTensor JaggedAccess::Make(at::Tensor packed, at::Tensor offsets, int64_t ragged_dim) {
  JaggedTensor jagged;
  jagged.packed_ = std::move(packed);
  jagged.offsets_ = std::move(offsets);
  jagged.ragged_dim_ = ragged_dim;
  return jagged;
}

absl::StatusOr<JaggedTensor> JaggedTensor::Create(const at::Tensor& values,
                                                  const at::Tensor& offsets, int64_t ragged_dim) {
  TD_RETURN_IF_ERROR(CheckTensor(values));
  TD_RETURN_IF_ERROR(CheckTensor(offsets));
  if (ragged_dim < 1 || ragged_dim > values.dim()) {
    return Error(Reason::kIncompatible, "ragged dimension ", ragged_dim,
                 " does not exist for values of shape ", FormatShape(values.sizes()));
  }
  if (offsets.dim() != 1 || !c10::isIntegralType(offsets.scalar_type(), /*includeBool=*/false)) {
    return Error(Reason::kIncompatible, "offsets must be a one-dimensional integer tensor");
  }
  return CatchErrors([&]() -> absl::StatusOr<JaggedTensor> {
    at::Tensor owned = HostTensor(HostValues(offsets.to(at::kCPU, at::kLong).contiguous()));
    TD_RETURN_IF_ERROR(CheckOffsets(HostValues(owned), values.size(ragged_dim - 1)));
    return JaggedAccess::Make(values.movedim(ragged_dim - 1, 0), std::move(owned), ragged_dim);
  });
}

Shape JaggedTensor::shape() const {
  Shape shape = packed_.sizes().vec();
  shape[0] = size();
  return Inserted(std::move(shape), ragged_dim_, kRagged);
}

at::Tensor JaggedTensor::values() const {
  return ragged_dim_ == 1 ? packed_ : packed_.movedim(0, ragged_dim_ - 1);
}

at::Tensor JaggedTensor::operator[](int64_t row) const {
  const c10::IntArrayRef offsets = HostValues(offsets_);
  return values().slice(ragged_dim_ - 1, offsets.at(row), offsets.at(row + 1));
}

absl::StatusOr<int64_t> CountNonTensorValues(c10::IntArrayRef batch_size) {
  TD_ASSIGN_OR_RETURN(const int64_t count, CountElements(batch_size));
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_non_tensor_values, count, "non-tensor values"));
  TD_RETURN_IF_ERROR(CheckMetadataRoom(static_cast<double>(count) * sizeof(NonTensorValue)));
  return count;
}

}  // namespace tdserve
