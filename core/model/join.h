#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "core/memory/slab.h"
#include "core/model/node.h"

// Gathering rows from several tensordicts that have the same keys, dtypes and trailing shapes. Lazy
// stacks among them must be stacked along their first dimension.

namespace tdserve {

// Says whether the data of the leaf at a path will be read. If empty, all will be.
using LeafFilter = std::function<bool(Path)>;

// Like `tensor` with `rows` rows, whose values must not be read.
at::Tensor Placeholder(const at::Tensor& tensor, int64_t rows);
// Likewise with any shape, which has elements only if `tensor` has.
at::Tensor Placeholder(const at::Tensor& tensor, const Shape& shape);

// Consecutive rows of one source.
struct RowRun {
  size_t source;
  int64_t start;
  int64_t count;
};

// For tensors that were left in pieces: what to send, one after the other, for each placeholder.
using Pieces = absl::flat_hash_map<const c10::TensorImpl*, std::vector<at::Tensor>>;

struct JoinOptions {
  LeafFilter wanted;         // The others get a Placeholder.
  Pieces* pieces = nullptr;  // If set, no tensor is copied; each is a placeholder listed here.
  Slab* slab = nullptr;      // If set, a joined tensor goes into its free room if it can.
};

// The rows of `runs`, in order, in new storage. It reads no other rows of the sources. On an
// accelerator its kernels follow the leaves and their bytes, not the runs or the sources.
absl::StatusOr<TensorDict> JoinRows(absl::Span<const TensorDict> sources,
                                    absl::Span<const RowRun> runs, const JoinOptions& options = {});
absl::StatusOr<Value> JoinEntries(absl::Span<const Value* const> sources,
                                  absl::Span<const RowRun> runs, const JoinOptions& options = {});

// Whether `td` is, or holds, a lazy stack.
bool HasLazyStack(const TensorDict& td);

}  // namespace tdserve
