#pragma once

#include "core/model/lookup.h"

// Joining what the members of a lazy stack hold, or the rows of a jagged tensor, into one value.

namespace tdserve {

// The entry in the form that `as` asks for. kIncompatible if it cannot take that form. It ignores
// `padding.by_key`.
absl::StatusOr<Value> Materialize(const Found& found, GetAs as = GetAs::kStored,
                                  const PadOptions& padding = {});

// The non-tensor entries of members that differ in their batch sizes, as one stack of the padded
// `batch_size`. A stack is padded with null, and a shared value is repeated.
absl::StatusOr<Value> PadNonTensors(const Found& found, const Shape& batch_size, PaddingSide side);

// Whether GetAs::kStored would give an entry that keeps every member's shape.
bool CanStack(const Found& found);

// For tensors that padding would lengthen: each row's or member's first size, on the host.
// Undefined if the members are scalars. `padded` is the shape of the padded tensor.
absl::StatusOr<at::Tensor> LengthsOf(const Found& found, c10::IntArrayRef padded, PaddingSide side);

}  // namespace tdserve
