#pragma once

#include <cstdint>
#include <optional>

#include "tdserve/nested_key.h"

// What a replay buffer is set up with, and what it reports. RemoteReplay, in remote_replay.h, has
// the calls.

namespace tdserve {

// Fixed when a name becomes a replay buffer.
struct ReplaySettings {
  int64_t max_rows = 0;  // The oldest rows past this many are dropped.
  double alpha = 1;      // A row is drawn in proportion to its priority to this power.
  // The entry whose value says which episode a row is a step of. Slices need it.
  std::optional<NestedKey> episode;
  int64_t min_rows = 1;  // A sample waits for this many.
  // If set, the rows to draw for each that is appended after the first `min_rows`. Whichever side
  // is more than `slack` drawn rows ahead of that waits.
  std::optional<double> samples_per_insert;
  double slack = 0;

  bool operator==(const ReplaySettings&) const = default;
};

// The state of a replay buffer at one moment.
struct ReplayCounts {
  ReplaySettings settings;
  int64_t rows = 0;
  int64_t inserted = 0;  // Rows that have been appended, with those that have gone since.
  int64_t sampled = 0;   // Rows that have been drawn; each step of a slice counts.
  int64_t episodes = 0;  // Of which rows are present.
  double max_priority = 0;
  int64_t waiting_appends = 0;
  int64_t waiting_samples = 0;
};

}  // namespace tdserve
