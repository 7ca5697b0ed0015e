#pragma once

#include "core/model/lookup.h"

// Joining what the members of a lazy stack hold, or the rows of a jagged tensor, into one value.

namespace tdserve {

// The entry in the form that `as` asks for. kIncompatible if it cannot take that form.
absl::StatusOr<Value> Materialize(const Found& found, GetAs as = GetAs::kStored,
                                  PadOptions padding = {});

// Whether GetAs::kStored would give an entry that keeps every member's shape.
bool CanStack(const Found& found);

// For tensors that padding would lengthen: each row's or member's first size, on the host.
// Undefined if the members are scalars. `padded` is the shape of the padded tensor.
absl::StatusOr<at::Tensor> LengthsOf(const Found& found, c10::IntArrayRef padded, PaddingSide side);

}  // namespace tdserve
