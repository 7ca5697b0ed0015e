#pragma once

#include <cstdint>

#include "core/model/node.h"

// Checking rows that are about to be added to a Table.

namespace tdserve {

// kIncompatible, naming the key, unless every lazy stack in `td` is stacked along dimension 0.
absl::Status CheckStackedByRow(const TensorDict& td);

// `more` with the key order, kinds and device of `model`, whose last row, if it has one, shows what
// the members of its lazy stacks hold. kIncompatible, naming the key, unless it has the same keys,
// dtypes and trailing shapes.
absl::StatusOr<TensorDict> Conform(const TensorDict& more, const TensorDict& model);

}  // namespace tdserve
