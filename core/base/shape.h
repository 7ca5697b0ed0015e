#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include <absl/status/statusor.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include "tdserve/entry_info.h"

namespace tdserve {

// The product of `shape`. kInvalidValue for a negative size, or if the bytes or strides of a tensor
// of that shape could overflow; kLimitExceeded past max_rank.
absl::StatusOr<int64_t> CountElements(c10::IntArrayRef shape);

// kLimitExceeded past max_batch_size. Sizes below 1 count as 1.
absl::Status CheckBatchSize(c10::IntArrayRef batch_size);

inline Shape WithRows(Shape shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

inline Shape WithSize(Shape shape, int64_t dim, int64_t size) {
  shape[dim] = size;
  return shape;
}

bool StartsWith(c10::IntArrayRef shape, c10::IntArrayRef prefix);

// The number of leading dimensions in which the two agree.
size_t CountCommonDims(c10::IntArrayRef a, c10::IntArrayRef b);

// Marks as kRagged the dimensions of `merged` in which `other` differs; all, if the ranks do.
void MergeShape(Shape& merged, c10::IntArrayRef other);

// `values` with `value` inserted at, or the element removed from, position `dim`.
template <typename Vector>
Vector Inserted(Vector values, int64_t dim, typename Vector::value_type value) {
  values.insert(values.begin() + dim, std::move(value));
  return values;
}
template <typename Vector>
Vector Erased(Vector values, int64_t dim) {
  values.erase(values.begin() + dim);
  return values;
}

// torch's name, such as "bfloat16". Empty for a dtype that a TensorDict cannot hold.
std::string_view DtypeName(c10::ScalarType dtype);
std::optional<c10::ScalarType> ParseDtype(std::string_view name);

}  // namespace tdserve
