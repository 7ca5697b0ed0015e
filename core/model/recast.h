#pragma once

#include <cstdint>
#include <optional>

#include "core/model/node.h"

// The same content as another kind of leaf, or in another dtype. They throw what libtorch throws.

namespace tdserve {

// `data` with only its first `dims` dimensions. A stack's others become lists in its values.
absl::StatusOr<NonTensor> FoldIntoLists(const NonTensor& data, size_t dims);

// As ShapeOf, but with the length of a jagged tensor's rows if it has some and all are that long.
Shape TightShapeOf(const Value& leaf);

// The rows of a tensor or a jagged tensor as a jagged one that is ragged in `ragged_dim`, or as a
// dense one if that is unset. Unless it has that form already, its TightShapeOf is not ragged.
absl::StatusOr<Value> WithRaggedDim(const Value& leaf, std::optional<int64_t> ragged_dim);

// A tensor or a jagged tensor in `dtype`. None if that would change one of its values.
absl::StatusOr<Value> CastIfLossless(const Value& leaf, c10::ScalarType dtype);

// What the nested lists held from which a tensor was made.
struct ListItems {
  // For `dims`: all but the batch dimensions, as for the leaves of a list of tensordicts.
  static constexpr int64_t kWholeRows = -1;

  // kTensor or kArray. With any other tag they were numbers.
  NonTensorValue::Tag tag = NonTensorValue::Tag::kNone;
  int64_t dims = 0;  // Of each tensor or array.
};

// Turns a tensor or a jagged tensor back into those lists. The stack has its first `dims`
// dimensions, which are not ragged. None if the dtype has no numbers that non-tensor data can hold,
// or if the items would reach into those dimensions.
absl::StatusOr<Value> AsNonTensors(const Value& leaf, int64_t dims, ListItems items);

}  // namespace tdserve
