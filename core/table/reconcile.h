#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "core/model/recast.h"
#include "core/table/column.h"

// Bringing new rows and a column to one form, where they differ only by chance: two prompts were
// equally long, a list was empty, or a reward was a whole number. docs/inputs.md has the rules.

namespace tdserve {

// The entries that a client made from plain lists or numbers, and so had to guess the form of.
class InferredKeys {
 public:
  void Add(const NestedKey& key, ListItems items) { items_.insert_or_assign(key, items); }
  // For Python floats, which come as float64 so that the column can decide how many digits stay.
  void AddWideFloats(const NestedKey& key) { wide_floats_.push_back(key); }

  // Rounds those to float32, unless `stored_at` gives a leaf of their key that is of another kind
  // or dtype. Throws what libtorch throws.
  absl::StatusOr<TensorDict> NarrowFloats(
      TensorDict rows, absl::FunctionRef<const Value*(const NestedKey&)> stored_at) const;
  bool has_wide_floats() const { return !wide_floats_.empty(); }

  // Unset unless the leaf at `path`, or a tensordict that holds it, is among them.
  std::optional<ListItems> Find(Path path) const;

 private:
  absl::flat_hash_map<NestedKey, ListItems> items_;
  std::vector<NestedKey> wide_floats_;
};

struct Reconciling {
  std::optional<ListItems> inferred;  // As InferredKeys::Find.
  int64_t batch_dims = 1;             // Of the tensordict that holds the leaf. They always agree.
  bool may_change_column = false;
  bool has_had_rows = true;
  // Whether even dense tensors may differ in length, and any jagged rows make the column jagged.
  bool takes_any_length = false;
};

// The rows that a column has.
struct StoredRows {
  const Value& model;
  int64_t size;
  // As Column::Join. It is called only if the column may have to change.
  std::function<absl::StatusOr<Value>(bool wanted)> join;
};

inline StoredRows RowsIn(const Column& column) {
  return {column.model(), column.size(), [&column](bool wanted) { return column.Join(wanted); }};
}

struct Reconciled {
  Value rows;    // None if the two have no form in common.
  Value stored;  // If it is not none, the column's rows in the new form that it needs.
};

// `rows` is a leaf that starts with the batch dimensions. Changing the column's form costs all its
// rows, but can happen only a few times in its life. Throws what libtorch throws.
absl::StatusOr<Reconciled> Reconcile(Value rows, const StoredRows& column, const Reconciling& how);

}  // namespace tdserve
