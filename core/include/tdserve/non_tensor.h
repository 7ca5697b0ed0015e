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

// Plain data that is no tensor: null, bool, int64, double, UTF-8 text, bytes, or a list or a map of
// these.
class NonTensorValue {
 public:
  struct Bytes {
    std::string data;
    friend bool operator==(const Bytes&, const Bytes&) = default;
  };
  using List = std::vector<NonTensorValue>;
  using Map = std::vector<std::pair<std::string, NonTensorValue>>;  // In insertion order.
  using Variant =
      std::variant<std::monostate, bool, int64_t, double, std::string, Bytes, List, Map>;

  NonTensorValue() = default;  // Null.
  NonTensorValue(std::same_as<bool> auto value) : data_(value) {}
  NonTensorValue(std::signed_integral auto value) : data_(int64_t{value}) {}
  NonTensorValue(std::floating_point auto value) : data_(double{value}) {}
  NonTensorValue(const char* text) : data_(std::string(text)) {}
  NonTensorValue(std::string text) : data_(std::move(text)) {}
  NonTensorValue(Bytes bytes) : data_(std::move(bytes)) {}
  NonTensorValue(List list) : data_(std::move(list)) {}
  NonTensorValue(Map map) : data_(std::move(map)) {}

  bool is_null() const { return data_.index() == 0; }

  // Returns null if the value is not a T.
  template <typename T>
  const T* get_if() const {
    return std::get_if<T>(&data_);
  }
  const Variant& variant() const { return data_; }

  // As Python would print it, with control characters escaped.
  std::string ToString() const;

  bool operator==(const NonTensorValue& other) const;

 private:
  Variant data_;
};

// A non-tensor entry: one value for the whole batch, or a stack with one per element. Immutable;
// copies share their values.
class NonTensor {
 public:
  // Setting it in a TensorDict gives it that TensorDict's batch size.
  static NonTensor Shared(NonTensorValue value, Shape batch_size = {});

  // A one-dimensional stack.
  static NonTensor Stack(std::vector<NonTensorValue> values);

  // `values` is row-major. kIncompatible unless it has one value per element of `batch_size`.
  static absl::StatusOr<NonTensor> Stack(std::vector<NonTensorValue> values, Shape batch_size);

  bool is_stack() const { return is_stack_; }
  const Shape& batch_size() const { return batch_size_; }

  // The values of a stack, or the one shared value.
  absl::Span<const NonTensorValue> values() const { return {values_.get(), count_}; }

  // The value of the element at a row-major position.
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
