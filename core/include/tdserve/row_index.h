#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/status/statusor.h>

namespace tdserve {

// Python's start:stop:step. Bounds clamp, and count from the end when negative.
struct Slice {
  std::optional<int64_t> start;
  std::optional<int64_t> stop;
  int64_t step = 1;
};

// Picks rows along the first batch dimension.
class RowIndex {
 public:
  using Variant = std::variant<int64_t, Slice, std::vector<int64_t>, std::vector<bool>>;

  // One row; the dimension is removed. Negative rows count from the end.
  RowIndex(int64_t row) : data_(row) {}
  RowIndex(Slice slice) : data_(slice) {}

  // These rows in this order; repeats and negatives are allowed.
  static RowIndex Rows(std::vector<int64_t> rows) { return RowIndex(Variant(std::move(rows))); }

  // The rows where `mask`, which has one element per row, is true.
  static RowIndex Mask(std::vector<bool> mask) { return RowIndex(Variant(std::move(mask))); }

  // An integer tensor of rank 0 or 1, or a bool or uint8 mask of rank 1; otherwise
  // kIndexOutOfRange.
  static absl::StatusOr<RowIndex> FromTensor(const at::Tensor& index);

  const Variant& variant() const { return data_; }

 private:
  explicit RowIndex(Variant data) : data_(std::move(data)) {}

  Variant data_;
};

}  // namespace tdserve
