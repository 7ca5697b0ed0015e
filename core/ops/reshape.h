#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "core/model/join.h"

// The steps that pick along any dimension, or give the batch another shape. A dimension counts
// from the end if it is negative. The methods of TensorDict with the same names say what each does.

namespace tdserve {

struct AlongStep {
  int64_t dim;
  RowIndex index;
};
struct PointsStep {
  std::vector<int64_t> dims;
  std::vector<std::vector<int64_t>> positions;  // A list for each dimension.
};
struct ReshapeStep {
  Shape sizes;
};
struct FlattenStep {
  int64_t start_dim;
  int64_t end_dim;
};
struct UnflattenStep {
  int64_t dim;
  Shape sizes;
};
struct SqueezeStep {
  std::optional<int64_t> dim;
};
struct UnsqueezeStep {
  int64_t dim;
};
struct NarrowStep {
  std::vector<NarrowRange> ranges;
};

using BatchStep = std::variant<AlongStep, PointsStep, ReshapeStep, FlattenStep, UnflattenStep,
                               SqueezeStep, UnsqueezeStep, NarrowStep>;

// A leaf that `wanted` rejects is not copied, and gets arbitrary values; see TakeRows.
absl::StatusOr<TensorDict> ApplyBatchStep(const TensorDict& td, const BatchStep& step,
                                          const LeafFilter& wanted = {});

}  // namespace tdserve
