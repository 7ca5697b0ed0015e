#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/types/span.h>

#include "tdserve/entry_info.h"

namespace tdserve {

// One piece of plain data that is not a tensor: null, a bool, an int64, a double, UTF-8 text,
// bytes, or a list or a map of these. To store it in a TensorDict, wrap it in a NonTensor.
//
//   NonTensorValue uid = "episode-7";
//   if (const std::string* text = uid.get_if<std::string>()) Use(*text);
//
// It owns its content, so copying it copies all of that. No method changes the object, so many
// threads may use it at once.
class NonTensorValue {
 public:
  // Binary data, like Python's bytes. A bare std::string is text, and must be UTF-8.
  struct Bytes {
    std::string data;
    friend bool operator==(const Bytes&, const Bytes&) = default;
  };
  using List = std::vector<NonTensorValue>;
  using Map = std::vector<std::pair<std::string, NonTensorValue>>;  // In insertion order.
  using Variant =
      std::variant<std::monostate, bool, int64_t, double, std::string, Bytes, List, Map>;

  // What a list or a map stands for in Python. value.proto describes the maps' items. A program
  // that ignores the tag still sees all the data.
  enum class Tag : uint8_t { kNone, kTuple, kTensor, kArray };

  NonTensorValue() = default;  // Null.
  NonTensorValue(std::same_as<bool> auto value) : data_(value) {}
  NonTensorValue(std::signed_integral auto value) : data_(int64_t{value}) {}
  NonTensorValue(std::floating_point auto value) : data_(double{value}) {}
  NonTensorValue(const char* text) : data_(std::string(text)) {}
  NonTensorValue(std::string text) : data_(std::move(text)) {}
  NonTensorValue(Bytes bytes) : data_(std::move(bytes)) {}
  NonTensorValue(List list) : data_(std::move(list)) {}
  NonTensorValue(Map map) : data_(std::move(map)) {}
  NonTensorValue(Tag tag, NonTensorValue value) : data_(std::move(value.data_)), tag_(tag) {}

  bool is_null() const { return data_.index() == 0; }

  // Returns the value if it is a T, and otherwise nullptr. T is one of Variant's types. Nothing is
  // converted: every integer is an int64_t, and every floating-point number is a double.
  template <typename T>
  const T* get_if() const {
    return std::get_if<T>(&data_);
  }
  const Variant& variant() const { return data_; }
  Tag tag() const { return tag_; }

  // Formats the value for a message, in Python-like syntax and with control characters escaped.
  std::string ToString() const;

  // Equal values have the same type and tag, so 1 differs from 1.0. The order of a map's items
  // counts.
  bool operator==(const NonTensorValue& other) const;

 private:
  Variant data_;
  Tag tag_ = Tag::kNone;
};

// An entry of a TensorDict that holds plain data instead of a tensor. It is either one value that
// the whole batch shares (Python's NonTensorData), or a stack with one value per element of the
// batch (Python's NonTensorStack).
//
//   absl::Status status = td.Set("task", NonTensor::Shared("cartpole"));
//   status = td.Set("uid", NonTensor::Stack({"a", "b", "a"}));  // If `td` has three rows.
//
// A stack has at least one batch dimension, and exactly one value per element. The values are
// immutable and copies share them, so copying is cheap and many threads may use one at once.
class NonTensor {
 public:
  // One value for the whole batch. `batch_size` can usually be left out: TensorDict::Set replaces
  // it with the tensordict's batch size, unless it already starts with that.
  static NonTensor Shared(NonTensorValue value, Shape batch_size = {});

  // A stack whose batch size is {values.size()}.
  static NonTensor Stack(std::vector<NonTensorValue> values);

  // A stack of any batch size, with `values` in row-major order. An empty batch size gives a shared
  // value. Fails with kIncompatible unless there is one value per element, and with kInvalidValue
  // for a negative size.
  static absl::StatusOr<NonTensor> Stack(std::vector<NonTensorValue> values, Shape batch_size);

  bool is_stack() const { return is_stack_; }
  const Shape& batch_size() const { return batch_size_; }

  // The values of a stack in row-major order, or the one shared value.
  absl::Span<const NonTensorValue> values() const { return {values_.get(), count_}; }

  // Returns the value of the element at a row-major position, which must be within the batch. A
  // shared value is returned for every position.
  const NonTensorValue& operator[](int64_t element) const {
    return values()[is_stack_ ? element : 0];
  }

 private:
  friend struct NonTensorAccess;
  NonTensor() = default;

  std::shared_ptr<const NonTensorValue> values_;
  size_t count_ = 0;
  Shape batch_size_;
  bool is_stack_ = false;
};

}  // namespace tdserve
