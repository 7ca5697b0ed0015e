#pragma once

#include "tdserve/tensor_dict.h"

namespace tdserve {

// As TensorDict::Narrow.
absl::StatusOr<TensorDict> NarrowLeaves(TensorDict td, absl::Span<const NarrowRange> ranges);

}  // namespace tdserve
