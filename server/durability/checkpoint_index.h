#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "core/table/row_ids.h"
#include "tdserve/queue_types.h"
#include "tdserve/replay_types.h"

namespace tdserve {

// The content of a data folder's checkpoint.json, which docs/files.md describes.
struct CheckpointIndex {
  struct Part {
    std::string file;
    std::string seal;
    int64_t dropped_rows = 0;  // At the file's start.

    bool operator==(const Part&) const = default;
  };
  struct Replay {
    ReplaySettings settings;
    Part state;

    bool operator==(const Replay&) const = default;
  };
  struct Name {
    uint64_t version = 0;
    bool locked = false;
    absl::Time expires = absl::InfiniteFuture();
    bool on_host = false;
    RowIds ids;
    std::optional<int64_t> max_rows;
    std::vector<Part> parts;  // At least one.
    std::map<std::string, std::string> metadata;
    std::optional<Replay> replay;

    bool operator==(const Name&) const = default;
  };

  struct Queue {
    uint64_t version = 0;
    QueueSettings settings;
    bool is_finished = false;
    Part state;
    std::vector<Part> cells;  // Oldest first.

    // Any other change makes a new file of its state.
    bool operator==(const Queue& other) const { return state == other.state; }
  };

  // The write-ahead log that follows it.
  struct Log {
    uint64_t first_file = 0;
    std::string lineage;  // See Checkpointer.
    Part replies;

    bool operator==(const Log&) const = default;
  };

  // kMalformed if it is damaged or of a newer format.
  static absl::StatusOr<CheckpointIndex> Parse(const std::string& text);
  std::string Serialize() const;

  uint64_t last_version = 0;
  int64_t highest_row_id = 0;  // No name has had a higher one, as far as checkpoints know.
  absl::Time saved_at;
  // Whether a server may have acknowledged writes that neither it nor its log has. If one starts
  // and finds this set, the last crashed.
  bool may_lack_writes = false;
  std::map<std::string, Name> names;
  std::map<std::string, Queue> queues;
  std::optional<Log> log;
};

}  // namespace tdserve
