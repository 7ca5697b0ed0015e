#pragma once

#include <vector>

#include "tdserve/tensor_dict.h"

namespace tdserve {

bool HasPredicate(const std::vector<KeySet>& sets);

// Turns each predicate into the list of the leaves that it selects. `entries` is what Describe
// returned for the tensordict to be split.
std::vector<KeySet> ResolvePredicates(const std::vector<KeySet>& sets,
                                      const std::vector<EntryInfo>& entries);

}  // namespace tdserve
