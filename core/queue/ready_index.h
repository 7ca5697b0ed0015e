#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/container/btree_set.h>
#include <absl/container/node_hash_map.h>

#include "core/queue/shelves.h"

namespace tdserve {

// What takes that can share an index have in common: all but their counts and compared values.
struct IndexShape {
  std::vector<NestedKey> needs;  // Sorted. A row must have a column at or under each.
  std::vector<Probe> probes;
  std::optional<NestedKey> group_by;
  int64_t group_size = 1;
  bool has_group_timeout = false;

  friend bool operator==(const IndexShape&, const IndexShape&) = default;
};

// What a take counts: one row, or the rows of one group. Oldest first.
using Unit = std::vector<RowId>;

std::vector<RowId> RowsOf(absl::Span<const Unit> units);

// The rows that one consumer could be given by takes of one shape, kept up to date so that no take
// has to look at the others.
//
// Its owner calls Remove before a row changes, Add afterwards, and Refile after the last change.
class ReadyIndex {
 public:
  // Reads every row.
  ReadyIndex(IndexShape shape, size_t consumer, const RowStore& store);
  ReadyIndex(const ReadyIndex&) = delete;
  ReadyIndex& operator=(const ReadyIndex&) = delete;

  const IndexShape& shape() const { return shape_; }

  // For when columns have been declared, which no row has yet.
  void FindColumns(const RowStore& store);

  void Add(RowId id, const QueueRow& row) { Note(id, row, 1); }
  void Remove(RowId id, const QueueRow& row) { Note(id, row, -1); }
  void Refile();

  // The oldest units that meet the condition, at most `count`. An incomplete group counts if one of
  // its rows has been ready since `overdue` or before. No two groups have one value.
  std::vector<Unit> Pick(int64_t count, const Matcher& matcher, absl::Time overdue) const;

  // Fills in `ready` and the fields after it.
  void Explain(const Matcher& matcher, ConsumerCounts& counts) const;

  bool HasAllNeeds(const QueueRow& row) const;
  Facts FactsOf(const QueueRow& row) const { return facts_.Read(row); }
  Datum GroupOf(const QueueRow& row) const { return row.DatumIn(group_column_); }

  // These two go by the rows that the consumer has yet to acknowledge, ready or not.
  int64_t RowsLackedBy(const Datum& group) const;  // 0 unless it has begun.
  int64_t full_group_count() const { return full_group_count_; }

 private:
  struct Group;
  using GroupShelves = Shelves<const Group*>;
  using Filed = std::optional<std::pair<GroupShelves::Shelf, GroupShelves::Place>>;
  // The rows with one value, which may be enough for several groups.
  struct Group {
    int64_t unacknowledged = 0;
    // Those that are pending and have all that is needed.
    absl::btree_map<Facts, absl::btree_set<RowId>> ready;
    absl::btree_multiset<absl::Time> ready_since;  // Only with a timeout.
    Filed by_age;
    Filed by_time;
    bool has_changed = false;
  };

  void Note(RowId id, const QueueRow& row, int sign);
  void NoteInGroup(RowId id, const QueueRow& row, int sign, const Facts* facts);
  void File(Group& group);

  const IndexShape shape_;
  const size_t consumer_;
  std::vector<std::vector<size_t>> needed_columns_;
  FactReader facts_;
  std::optional<size_t> group_column_;

  std::vector<int64_t> lacking_;                       // For each need, the pending rows without.
  absl::flat_hash_map<Facts, int64_t> rows_by_facts_;  // Of the pending rows that lack none.
  // Rows or, for groups, those with enough ready rows, by their oldest.
  GroupShelves by_age_;
  GroupShelves by_time_;  // With a timeout: all groups, by when their first row was ready.
  absl::node_hash_map<Datum, Group> groups_;
  std::vector<Datum> changed_groups_;
  int64_t full_group_count_ = 0;
};

}  // namespace tdserve
