#pragma once

#include <cstdint>
#include <optional>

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

  // Unset unless the leaf at `path`, or a tensordict that holds it, is among them.
  std::optional<ListItems> Find(Path path) const;

 private:
  absl::flat_hash_map<NestedKey, ListItems> items_;
};

struct Reconciling {
  std::optional<ListItems> inferred;  // As InferredKeys::Find.
  int64_t batch_dims = 1;             // Of the tensordict that holds the leaf. They always agree.
  bool may_change_column = false;
  bool has_had_rows = true;
};

struct Reconciled {
  Value rows;                    // None if the two have no form in common.
  std::optional<Column> column;  // The same rows as before in a new form, if it needs one.
};

// `rows` is a leaf that starts with the batch dimensions. Changing the column's form costs all its
// rows, but can happen only a few times in its life. Throws what libtorch throws.
absl::StatusOr<Reconciled> Reconcile(Value rows, const Column& column, const Reconciling& how);

}  // namespace tdserve
