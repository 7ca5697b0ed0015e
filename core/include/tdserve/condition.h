#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "tdserve/nested_key.h"
#include "tdserve/non_tensor.h"

namespace tdserve {

// A test of a queue's rows, by columns that hold one number or one string for each row.
//
//   const Condition fresh = Col("policy") >= step - 2 && !Has("dropped");
//
// As in SQL, a comparison with a column that a row does not have yet is neither true nor false, so
// the row meets neither it nor its negation. A value that is null, NaN or a list equals nothing.
//
// It is plain data, and is checked only when a queue uses it.
struct Condition {
  enum class Test : uint8_t {
    kHas,
    kIsIn,
    kLess,
    kLessOrEqual,
    kGreater,
    kGreaterOrEqual,
    kAll,
    kAny,
    kNot,
  };

  Test test = Test::kAll;              // Without operands, kAll is met by every row.
  NestedKey key;                       // For the tests up to kGreaterOrEqual.
  std::vector<NonTensorValue> values;  // Bools, numbers or strings: one, or any number for kIsIn.
  std::vector<Condition> operands;     // For kAll and kAny, and one for kNot.
};

// Whether a row has this column, or any under it.
inline Condition Has(NestedKey key) { return {Condition::Test::kHas, std::move(key)}; }

inline Condition operator&&(Condition a, Condition b) {
  return {.test = Condition::Test::kAll, .operands = {std::move(a), std::move(b)}};
}
inline Condition operator||(Condition a, Condition b) {
  return {.test = Condition::Test::kAny, .operands = {std::move(a), std::move(b)}};
}
inline Condition operator!(Condition condition) {
  return {.test = Condition::Test::kNot, .operands = {std::move(condition)}};
}

// A column, to be compared with a value.
class Col {
 public:
  explicit Col(NestedKey key) : key_(std::move(key)) {}

  Condition IsIn(std::vector<NonTensorValue> values) const {
    return {Test::kIsIn, key_, std::move(values)};
  }
  Condition operator==(const NonTensorValue& value) const { return With(Test::kIsIn, value); }
  Condition operator!=(const NonTensorValue& value) const { return !With(Test::kIsIn, value); }
  Condition operator<(const NonTensorValue& value) const { return With(Test::kLess, value); }
  Condition operator>(const NonTensorValue& value) const { return With(Test::kGreater, value); }
  Condition operator<=(const NonTensorValue& value) const {
    return With(Test::kLessOrEqual, value);
  }
  Condition operator>=(const NonTensorValue& value) const {
    return With(Test::kGreaterOrEqual, value);
  }

 private:
  using Test = Condition::Test;

  Condition With(Test test, const NonTensorValue& value) const {
    return {test, key_, std::vector(1, value)};
  }

  NestedKey key_;
};

}  // namespace tdserve
