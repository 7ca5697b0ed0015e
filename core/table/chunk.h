#pragma once

#include <cstdint>
#include <vector>

#include "core/memory/slab.h"
#include "core/model/node.h"

// Chunks: what a Column keeps its rows in. A chunk is one entry with a first dimension: a tensor, a
// jagged tensor, non-tensor data or a lazy stack. These functions hide which.

namespace tdserve {

// The most that one block of a column holds, unless a single row weighs more. The bytes bound what
// rewriting a block costs, and the rows what a change to its list of patches does.
inline constexpr int64_t kMaxBlockBytes = int64_t{4} << 20;
inline constexpr int64_t kMaxBlockRows = 2048;

// The first batch size, or 0 if there is none or it is ragged.
int64_t RowCount(const TensorDict& td);
int64_t RowCount(const Value& chunk);

// What rows `begin` up to `end` of a chunk, or of any entry, take in tensors and in non-tensor
// data. For non-tensor data and lazy stacks these take time for each row.
int64_t TensorBytesOfRows(const Value& chunk, int64_t begin, int64_t end);
int64_t NonTensorBytesOfRows(const Value& chunk, int64_t begin, int64_t end);
// Both, and about what their offsets or members take.
int64_t WeightOfRows(const Value& chunk, int64_t begin, int64_t end);

// About what a chunk takes beside its first `rows` rows, which weigh `weight`. Constant time.
int64_t SpareWeight(const Value& chunk, int64_t rows, int64_t weight);

// Whether keeping `chunk` would keep much else, as it would a small leaf of an upload.
bool SharesItsStorage(const Value& chunk);

// Like `chunk` with no rows, and none of its memory. One shared value stays shared.
absl::StatusOr<Value> WithoutRows(const Value& chunk);

// `chunk` with its bytes consecutive and on the device of `model`; a copy if they are not yet.
absl::StatusOr<Value> AsPlain(const Value& chunk, const Value& model);

// The plain `chunk` cut to the size of blocks, each of which can be freed or used again alone.
// Tensors are not copied: they become parts of a Slab.
absl::StatusOr<std::vector<Value>> SplitIntoBlocks(const Value& chunk);

// A chunk like `model` with room for `rows` rows and, if it is jagged, `weight` bytes of them.
absl::StatusOr<Value> MakeRoom(const Value& model, int64_t rows, int64_t weight, Slab* slab);

// Whether `more` fits in `room` from row `end` on.
bool HasRoom(const Value& room, int64_t end, const Value& more);

// Writes it there. Others may read the rows before `end` meanwhile. Throws what libtorch throws.
void Fill(const Value& room, int64_t end, const Value& more);

}  // namespace tdserve
