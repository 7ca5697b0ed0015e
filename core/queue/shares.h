#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/queue/ready_index.h"

namespace tdserve {

// Deals `units` into `size` shares whose numbers of units differ by at most one, each oldest first.
// With `balance_by`, which every row has, the sums of that column's numbers or lengths come out
// about equal.
std::vector<std::vector<Unit>> Deal(std::vector<Unit> units, int64_t size, const RowStore& store,
                                    std::optional<size_t> balance_by);

}  // namespace tdserve
