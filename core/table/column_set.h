#pragma once

#include <cstdint>
#include <vector>

#include <absl/functional/function_ref.h>

#include "core/table/column.h"

namespace tdserve {

// The columns of a tensordict, in the order of its keys: each leaf, and each lazy stack as a whole.
std::vector<const Value*> ColumnsOf(const Value& td);

// Rows that are kept by column, with their keys kept once.
struct ColumnSet {
  // Gets the schemas of the set and of its operand, and returns that of each outcome. It may move,
  // drop and repeat entries, but never copy one: columns are followed by their entries' identity.
  using KeyOperation =
      absl::FunctionRef<absl::StatusOr<std::vector<TensorDict>>(TensorDict, const TensorDict&)>;

  // No rows, but the keys and forms of `td`, whose lazy stacks are stacked by row.
  static absl::StatusOr<ColumnSet> Like(const TensorDict& td);

  // Adds rows with the schema's keys, in its order, and keeps their storage.
  absl::Status Adopt(const TensorDict& more);

  ColumnSet Slice(int64_t start, int64_t count) const;

  // A tensordict of `count` rows like the schema, with `make(column, its path)` for each column.
  absl::StatusOr<TensorDict> Assemble(
      int64_t count, absl::FunctionRef<absl::StatusOr<Value>(const Column&, Path)> make) const;

  int64_t CountUniform() const;

  // What `added`, one for each column, weigh now that they have been appended.
  int64_t WeightOfAppended(absl::Span<const Value* const> added) const;

  // To be called after a change, which may have given a uniform column a new model.
  absl::Status UpdateSchema();
  // Likewise after a column has been replaced. It takes an allocation for each column.
  absl::Status RebuildSchema();

  // The position in `columns` of each entry of the schema.
  absl::flat_hash_map<const Value*, size_t> NumberColumns() const;

  int64_t Weigh(int64_t start, int64_t count) const;

  // Runs an operation that only moves entries between keys, without touching a row. `operand`, if
  // any, has as many rows on the same device. Neither has a lazy stack.
  absl::StatusOr<std::vector<ColumnSet>> MapKeys(KeyOperation operation,
                                                 const ColumnSet* operand) const;

  Value schema;                 // A tensordict without rows, whose entries are the columns' models.
  std::vector<Column> columns;  // As ColumnsOf(schema).
  int64_t rows = 0;
  bool has_lazy_stack = false;
};

}  // namespace tdserve
