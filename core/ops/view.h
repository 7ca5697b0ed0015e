#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "core/model/rows.h"
#include "core/ops/reshape.h"

namespace tdserve {

struct DescendStep {
  NestedKey key;
};
struct SelectStep {
  std::vector<NestedKey> keys;
  SelectOptions options;
};
struct ExcludeStep {
  std::vector<NestedKey> keys;
};

// One step from a tensordict to the part of it that a caller wants.
using ViewStep = std::variant<DescendStep, RowIndex, SelectStep, ExcludeStep, BatchStep>;

// Whether the outcome's rows are other than the source's, and so have no ids.
inline bool PicksRows(const ViewStep& step) {
  return std::holds_alternative<RowIndex>(step) || std::holds_alternative<BatchStep>(step);
}

// What the caller will read of a view's result. Other leaves keep their keys, dtypes and shapes,
// but are not gathered, and their values must not be used.
struct Demand {
  static Demand Everything() { return {.under = NestedKey()}; }
  static Demand Entry(NestedKey key) { return {.under = std::move(key)}; }
  static Demand MetadataOnly() { return {}; }

  std::optional<NestedKey> under;
};

// Accepts the leaves that survive `steps` and are then in demand. It refers to both arguments.
absl::StatusOr<LeafFilter> FilterFor(absl::Span<const ViewStep> steps, const Demand& demand);

// Applies `steps` in order. Picking rows gathers only the leaves that reach the end in demand.
absl::StatusOr<TensorDict> ApplyView(TensorDict td, absl::Span<const ViewStep> steps,
                                     const Demand& demand);

}  // namespace tdserve
