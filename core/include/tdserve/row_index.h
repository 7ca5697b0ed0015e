#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/status/statusor.h>

namespace tdserve {

// A range of rows, like Python's start:stop:step. A negative bound counts from the end, and a bound
// past either end is clamped.
struct Slice {
  std::optional<int64_t> start;  // The first row; 0 if unset.
  std::optional<int64_t> stop;   // One past the last row; the number of rows if unset.
  int64_t step = 1;              // At least 1.
};

// Picks rows along the first batch dimension, by one position, a slice, a list or a mask.
//
//   td.Index(3);                       // Python's td[3]
//   td.Index(Slice{1, 5});             // td[1:5]
//   td.Index(RowIndex::Rows({0, 2}));  // td[[0, 2]]
//
// An index is not checked until it is applied to a tensordict. No method changes the object, so
// many threads may use it at once.
class RowIndex {
 public:
  using Variant = std::variant<int64_t, Slice, std::vector<int64_t>, std::vector<bool>>;

  // Picks one row, and removes the first batch dimension. A negative row counts from the end.
  RowIndex(int64_t row) : data_(row) {}

  // Picks a range of rows. This and the forms below keep the first batch dimension.
  RowIndex(Slice slice) : data_(slice) {}

  // Picks these rows, in this order. A row may repeat, and a negative one counts from the end.
  static RowIndex Rows(std::vector<int64_t> rows) { return RowIndex(Variant(std::move(rows))); }

  // Picks the rows where `mask` is true. It must have one element per row.
  static RowIndex Mask(std::vector<bool> mask) { return RowIndex(Variant(std::move(mask))); }

  // Copies an index out of a tensor on any device. A bool or uint8 tensor of rank 1 is a mask. Any
  // other integer tensor is one row if its rank is 0, and a list of rows if its rank is 1.
  //
  // Fails with kIndexOutOfRange for any other dtype or rank, and with kWrongType for a tensor that
  // TensorDict::Set would refuse.
  static absl::StatusOr<RowIndex> FromTensor(const at::Tensor& index);

  const Variant& variant() const { return data_; }

 private:
  explicit RowIndex(Variant data) : data_(std::move(data)) {}

  Variant data_;
};

}  // namespace tdserve
