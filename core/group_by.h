#pragma once

#include <cstdint>
#include <vector>

#include "tdserve/tensor_dict.h"

namespace tdserve {

// The order in which GroupBy gathers rows.
struct Grouping {
  Value values;
  at::Tensor indices;
  std::vector<int64_t> offsets;
};

// `column` is the key's entry, which has at least one dimension.
absl::StatusOr<Grouping> FindGroups(const Value& column);

}  // namespace tdserve
