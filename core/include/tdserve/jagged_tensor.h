#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/status/statusor.h>
#include <absl/types/span.h>

#include "tdserve/entry_info.h"

namespace tdserve {

// Rows that differ in the size of one dimension, held as values plus offsets like a torch.jagged
// nested tensor. It stays jagged when all rows happen to be equally long. Copies share storage.
class JaggedTensor {
 public:
  // Row i is values.slice(ragged_dim - 1, offsets[i], offsets[i + 1]). Shares the storage of
  // `values` and copies `offsets` to the host. kIncompatible unless the offsets are integers that
  // rise from 0 to that dimension's size.
  static absl::StatusOr<JaggedTensor> Create(const at::Tensor& values, const at::Tensor& offsets,
                                             int64_t ragged_dim = 1);

  // Copies `rows`. kIncompatible unless there is at least one, and they have the same dtype and
  // the same rank, at least 1, and differ in at most one dimension.
  static absl::StatusOr<JaggedTensor> FromRows(const std::vector<at::Tensor>& rows);

  // The number of rows.
  int64_t size() const { return offsets_.numel() - 1; }

  // The rows first, and kRagged at ragged_dim().
  Shape shape() const;
  int64_t ragged_dim() const { return ragged_dim_; }

  // The rows joined along their ragged dimension.
  at::Tensor values() const;

  // size() + 1 int64 values on the host. Do not write to them.
  const at::Tensor& offsets() const { return offsets_; }

  // A view of one row, which must exist.
  at::Tensor operator[](int64_t row) const;

 private:
  friend struct JaggedAccess;
  JaggedTensor() = default;

  at::Tensor packed_;  // values() with the ragged dimension moved to the front.
  at::Tensor offsets_;
  int64_t ragged_dim_ = 1;
};

}  // namespace tdserve
