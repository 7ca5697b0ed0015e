#pragma once

#include <cstdint>
#include <vector>

#include <absl/container/flat_hash_set.h>

#include "core/queue/row_store.h"

// Testing rows against a Condition. What a condition asks of a row is kept apart from what it makes
// of the answers, so that `policy >= 7` and `policy >= 8` can share one index.

namespace tdserve {

// One question to a row.
struct Probe {
  NestedKey key;
  bool reads_value = false;  // Otherwise it asks whether the row has the key, and gets 1 if so.

  friend auto operator<=>(const Probe&, const Probe&) = default;
};

// A row's answer to each of some probes.
using Facts = std::vector<Datum>;

// Good until the store's schema changes.
class FactReader {
 public:
  FactReader(const std::vector<Probe>& probes, const RowStore& store);

  Facts Read(const QueueRow& row) const;

 private:
  struct Source {
    bool reads_value;
    std::vector<size_t> columns;
  };
  std::vector<Source> sources_;
};

// kWrongType unless the column, if it exists, has one number or non-tensor value in each row. `use`
// says what needs that.
absl::Status CheckIsScalarColumn(const NestedKey& key, const RowStore& store, std::string_view use);

// A checked Condition. Good until the store's schema changes.
class Matcher {
 public:
  // kInvalidValue for a condition that is malformed, kWrongType for one that does not fit a column.
  static absl::StatusOr<Matcher> Bind(const Condition& condition, const RowStore& store);

  // Sorted.
  const std::vector<Probe>& probes() const { return probes_; }

  bool Matches(const Facts& facts) const { return Evaluate(root_, facts, kNo) == kYes; }
  // Whether it does now, or could once the row has the columns that it lacks.
  bool MayMatch(const Facts& facts) const { return Evaluate(root_, facts, kUnknown) != kNo; }

 private:
  enum Truth : uint8_t { kNo, kUnknown, kYes };  // So that "all" is the least, and "any" the most.
  struct Node {
    Condition::Test test = Condition::Test::kAll;
    size_t probe = 0;
    Datum bound;
    absl::flat_hash_set<Datum> members;
    std::vector<Node> operands;
  };

  absl::StatusOr<Node> Compile(const Condition& condition, const RowStore& store) const;
  static Truth Evaluate(const Node& node, const Facts& facts, Truth has_if_missing);

  std::vector<Probe> probes_;
  Node root_;
};

}  // namespace tdserve
