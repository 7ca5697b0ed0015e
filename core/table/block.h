#pragma once

#include <cstdint>

#include "core/model/node.h"

// The blocks of a Table: tensordicts that are made with room for rows, and filled in place.

namespace tdserve {

// The first batch size, or 0 if there is none or it is ragged.
int64_t RowCount(const TensorDict& td);

// kIncompatible, naming the key, unless every lazy stack in `td` is stacked along dimension 0.
absl::Status CheckStackedByRow(const TensorDict& td);

// `more` with the key order, kinds and device of `model`, whose row `model_row`, if not negative,
// shows what the members of its lazy stacks hold. kIncompatible, naming the key, unless it has the
// same keys, dtypes and trailing shapes.
absl::StatusOr<TensorDict> Conform(const TensorDict& more, const TensorDict& model,
                                   int64_t model_row);

// A block for `capacity` rows like those of `sample`. A jagged leaf gets room for rows as long as
// those of `sample` and of rows `begin` up to `end` of `recent` are on average.
absl::StatusOr<TensorDict> MakeBlock(const TensorDict& sample, int64_t capacity,
                                     const TensorDict& recent, int64_t begin, int64_t end);

// Whether the conforming `more` fits in `block` from row `end` on.
bool HasRoom(const TensorDict& block, int64_t end, const TensorDict& more);

// Writes it there. Others may read the rows before `end` meanwhile. Throws what libtorch throws.
void Fill(const TensorDict& block, int64_t end, const TensorDict& more);

// The memory that rows take, and that a whole block does. These take time by leaf and not by row,
// so they count a fixed amount for a non-tensor value or a member of a lazy stack.
int64_t WeightOfRows(const TensorDict& block, int64_t begin, int64_t end);
int64_t WeightOfBlock(const TensorDict& block);

int64_t TensorBytesOfRows(const TensorDict& block, int64_t begin, int64_t end);

}  // namespace tdserve
