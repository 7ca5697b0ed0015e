#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/model/join.h"

namespace tdserve {

// Rows that are known to exist. A list crosses between host and device at most once, and only if
// it is needed on the other side. Not thread-safe.
class Rows {
 public:
  struct Range {
    int64_t start;
    int64_t count;
    int64_t step;
  };

  explicit Rows(Range range) : range_(range), size_(range.count) {}
  // A one-dimensional int64 tensor on any device.
  explicit Rows(at::Tensor list) : size_(list.numel()), lists_{std::move(list)} {}

  // Checks `index` against the number of rows. An integer gives a range of one. `dim` is for the
  // message, if the "rows" are the positions along another dimension.
  static absl::StatusOr<Rows> Resolve(const RowIndex& index, int64_t rows, int64_t dim = 0);

  int64_t size() const { return size_; }
  const std::optional<Range>& range() const { return range_; }

  // Throws if a list would pass a limit or, on an accelerator, the budget.
  at::Tensor On(c10::Device device);
  c10::IntArrayRef OnHost() { return HostValues(On(at::kCPU)); }

 private:
  std::optional<Range> range_;
  int64_t size_;
  std::vector<at::Tensor> lists_;  // One per device.
  ScratchCharge on_accelerator_;   // For a list that On has made there.
};

// `td[rows]`. A leaf that `wanted` rejects is not gathered: it gets the right kind, dtype and
// shape, but arbitrary values, so the caller must drop it before anyone reads it.
absl::StatusOr<TensorDict> TakeRows(const TensorDict& td, Rows& rows,
                                    const LeafFilter& wanted = {});
absl::StatusOr<at::Tensor> TakeRows(const at::Tensor& tensor, Rows& rows, int64_t dim = 0);

// Consecutive rows of an entry, which must exist, sharing its storage.
absl::StatusOr<Value> SliceEntry(const Value& entry, int64_t start, int64_t count);

// TensorDict::IndexAlong, with a filter as for TakeRows. `dim` is 0 or one that `td` has.
absl::StatusOr<TensorDict> IndexRows(const TensorDict& td, const RowIndex& index,
                                     const LeafFilter& wanted, int64_t dim = 0);

// A dense tensordict with the keys and shapes of `model`, but with size 0 along `dim` and wherever
// it is ragged. It stands in for a lazy stack without members, which could show no keys.
absl::StatusOr<TensorDict> DenseAndEmpty(const TensorDict& model, int64_t dim);

// The entry at `index`, which must exist, along batch dimension `dim`. Shares storage.
absl::StatusOr<Value> SelectAlong(const Value& entry, int64_t dim, int64_t index);

}  // namespace tdserve
