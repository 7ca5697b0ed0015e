#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <absl/time/time.h>

#include "tdserve/condition.h"
#include "tdserve/entry_info.h"

// What a queue is asked, and what it reports. RemoteQueue, in remote_queue.h, has the calls.

namespace tdserve {

// The values of a queue's key column that name some rows.
using RowKeys = std::variant<std::vector<int64_t>, std::vector<std::string>>;

// Fixed when a queue is created.
struct QueueSettings {
  NestedKey key;  // The column whose integers or strings tell the rows apart.
  // Each gets every row. With none, rows stay until they are deleted.
  std::vector<std::string> consumers = {"default"};
  std::optional<int64_t> max_rows;  // Past this many, an append waits.
  // A row that a consumer has been given this often, without acknowledging it, is set aside.
  int64_t max_deliveries = 5;
};

// Which rows a take wants. A row is ready once it has every column that is named here, outside
// `where`, and meets `where`.
struct WorkQuery {
  // One rank's share of a batch that several take together.
  struct Part {
    int64_t rank = 0;
    int64_t size = 1;
    int64_t step = 0;  // Tells the batch from the others that these ranks take.
  };

  std::string consumer;  // May be empty if the queue has only one.
  // The columns to deliver, beside the key and `group_by`. A key may name a nested tensordict, of
  // which a row needs some column. If unset, the work has the columns that all its rows have.
  std::optional<std::vector<NestedKey>> select;
  Condition where;
  // If set, the count is of groups: `group_size` ready rows with one value in this column.
  std::optional<NestedKey> group_by;
  int64_t group_size = 0;
  // A group that is incomplete for this long after its first row was ready goes as it is.
  absl::Duration group_timeout = absl::InfiniteDuration();
  // If set, the count is that of the whole batch.
  std::optional<Part> part;
  // With `part`: a column whose numbers, or whose rows' lengths, are evened out among the shares.
  std::optional<NestedKey> balance_by;
};

// One consumer's part in QueueCounts.
struct ConsumerCounts {
  struct Lacking {
    NestedKey column;
    int64_t rows = 0;
  };

  std::string name;
  int64_t pending = 0;  // Rows that it has yet to be given, ready or not.
  int64_t leased = 0;
  int64_t failed = 0;
  int64_t waiting_takers = 0;

  // The pending rows, as its latest take saw them. Before its first, all count as ready.
  int64_t ready = 0;
  int64_t unmatched = 0;                   // They have the columns, but do not meet `where`.
  std::optional<int64_t> complete_groups;  // Among the ready ones, if it takes groups.
  int64_t in_incomplete_groups = 0;        // The ready rows that those groups leave over.
  std::vector<Lacking> lacking;            // The eight columns that the most rows lack.
};

// The state of a queue at one moment.
struct QueueCounts {
  struct Column {
    EntryInfo entry;  // Its first size is the number of rows that have it.
    int64_t held_bytes = 0;
  };

  QueueSettings settings;
  int64_t rows = 0;
  bool is_finished = false;
  int64_t waiting_appends = 0;
  std::vector<ConsumerCounts> consumers;
  std::vector<Column> columns;
};

}  // namespace tdserve
