#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/status/statusor.h>
#include <absl/types/span.h>

#include "tdserve/entry_info.h"

namespace tdserve {

// A batch of rows that differ in the size of one dimension, such as token sequences of different
// lengths. Like a torch.jagged nested tensor, it holds the rows joined in one tensor, and the
// offsets at which they start. It stays jagged even when all rows are equally long.
//
//   auto tokens = JaggedTensor::FromRows({at::ones({3}), at::ones({5})});
//   tokens->shape();    // {2, kRagged}
//   tokens->offsets();  // 0, 3, 8
//   (*tokens)[1];       // The row of five.
//
// The offsets are on the host, start at 0, never decrease, and end at the rows' total length.
// Copies share storage. No method changes the object, so many threads may use it at once.
class JaggedTensor {
 public:
  // Makes a jagged tensor whose row i is values.slice(ragged_dim - 1, offsets[i], offsets[i + 1]).
  // Shares the storage of `values`, and copies `offsets` to the host. `ragged_dim` is a position in
  // shape(), where dimension 0 counts the rows, so it is from 1 to values.dim().
  //
  // Fails with kIncompatible if `ragged_dim` is out of range, or if `offsets` is not a
  // one-dimensional integer tensor that goes from 0 to values.size(ragged_dim - 1) without
  // decreasing. Fails with kWrongType for a tensor that TensorDict::Set would refuse.
  static absl::StatusOr<JaggedTensor> Create(const at::Tensor& values, const at::Tensor& offsets,
                                             int64_t ragged_dim = 1);

  // Copies `rows` into a new jagged tensor. The ragged dimension is the one in which they differ,
  // or their first if their shapes are all equal.
  //
  // Fails with kIncompatible if there are no rows, if they are scalars, if their dtypes or ranks
  // differ, or if their shapes differ in more than one dimension. Fails with kWrongType as Create
  // does.
  static absl::StatusOr<JaggedTensor> FromRows(const std::vector<at::Tensor>& rows);

  // The number of rows.
  int64_t size() const { return offsets_.numel() - 1; }

  // The number of rows, followed by the shape of a row with kRagged for the size that varies.
  Shape shape() const;

  // The position of kRagged in shape(). At least 1.
  int64_t ragged_dim() const { return ragged_dim_; }

  // The rows joined along their ragged dimension, as a view of this tensor's storage.
  at::Tensor values() const;

  // Where each row starts in values(), followed by where the last one ends: size() + 1 int64 values
  // on the host. Copies share them, so do not write to them.
  const at::Tensor& offsets() const { return offsets_; }

  // Returns a view of one row. `row` must be from 0 to size() - 1.
  at::Tensor operator[](int64_t row) const;

 private:
  friend struct JaggedAccess;
  JaggedTensor() = default;

  at::Tensor packed_;  // values() with the ragged dimension moved to the front.
  at::Tensor offsets_;
  int64_t ragged_dim_ = 1;
};

}  // namespace tdserve
