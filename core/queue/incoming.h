#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "core/queue/datum.h"
#include "core/table/reconcile.h"

// Rows on their way into a queue, taken apart into columns.

namespace tdserve {

// The values of one leaf for some rows.
struct Cells {
  using Number = std::variant<int64_t, double>;

  // kOpaque for a tensor that has not just one number in each row.
  Datum DatumAt(int64_t row) const;

  Value rows;  // A tensor, a jagged tensor, or a non-tensor stack of one dimension.
  // A host copy of a tensor that has one number in each row, so that no take waits for the device.
  std::vector<Number> numbers;
};

// Whether `leaf` is a tensor of real numbers with one in each row.
bool HasOneNumberPerRow(const Value& leaf);

struct IncomingColumn {
  NestedKey key;
  Cells cells;
  std::optional<ListItems> inferred;
  std::vector<int64_t> positions;  // Of its rows among all that came.
};

struct Incoming {
  // Only the first batch dimension counts, and every entry needs `row_count` as its first size. A
  // member of a lazy stack may lack columns that others have.
  static absl::StatusOr<Incoming> From(const TensorDict& td, int64_t row_count,
                                       const InferredKeys& inferred);

  // Null if there is none.
  const IncomingColumn* Find(const NestedKey& key) const;

  int64_t row_count = 0;
  std::vector<IncomingColumn> columns;
};

// Fills `numbers` wherever it applies, with one transfer for all. Throws what libtorch throws.
absl::Status CopyNumbersToHost(absl::Span<Cells* const> all);

}  // namespace tdserve
