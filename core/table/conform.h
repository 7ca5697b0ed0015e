#pragma once

#include <cstdint>
#include <functional>

#include "core/model/node.h"

// Checking rows that are about to be added to a Table.

namespace tdserve {

// kIncompatible, naming the key, unless every lazy stack in `td` is stacked along dimension 0.
absl::Status CheckStackedByRow(const TensorDict& td);

// Such as "float32 rows of shape [3]".
std::string DescribeForm(const Value& entry);

// kIncompatible, describing both, unless the rows of the two leaves have one form.
absl::Status CheckSameForm(const Value& leaf, const Value& model);

// Gets a leaf whose form is not the stored one, its path and the batch rank of its tensordict.
// Returns what to add in its place, or none to refuse it.
using AdaptLeaf = std::function<absl::StatusOr<Value>(const Value&, Path, int64_t)>;

// `more` with the key order, kinds and device of `model`, whose last row, if it has one, shows what
// the members of its lazy stacks hold. kIncompatible, naming the key, unless it has the same keys,
// dtypes and trailing shapes, or `adapt` accepts the others.
absl::StatusOr<TensorDict> Conform(const TensorDict& more, const TensorDict& model,
                                   const AdaptLeaf& adapt = {});

}  // namespace tdserve
