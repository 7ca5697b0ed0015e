#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "tdserve/call_options.h"
#include "tdserve/queue_types.h"
#include "tdserve/replay_types.h"

// What Client gives to an operator's tools, such as `tdctl top` and `tdctl rebalance`.

namespace tdserve {

// What one server has done since it started, from Client::GetActivity. Rates come from the
// difference between two of these.
struct ServerActivity {
  // The totals of one method of the protocol.
  struct Method {
    std::string name;
    int64_t call_count = 0;   // Calls that have ended.
    int64_t error_count = 0;  // Those of them that failed.
    int64_t received_bytes = 0;
    int64_t sent_bytes = 0;
    absl::Duration total_time;  // With any waiting.
  };
  // A call that took 100 ms or more, and did not wait for rows, a version or room.
  struct SlowCall {
    std::string method;
    std::string name;    // What it was about, if anything, cut to 256 bytes.
    std::string client;  // The address that it came from.
    absl::Duration duration;
    absl::Duration age;  // Since it ended.
    absl::StatusCode code = absl::StatusCode::kOk;
  };
  struct Queue {
    std::string name;
    QueueCounts counts;  // Without `columns`, and without the consumers' fields from `ready` on.
  };
  struct Replay {
    std::string name;
    ReplayCounts counts;
  };

  absl::Duration uptime;
  std::string instance_id;           // New each time that the server starts.
  std::vector<Method> methods;       // Those that have been called.
  std::vector<SlowCall> slow_calls;  // The latest 32, newest first.
  // Of each kind, the 32 with the most rows among the first 1,000 by name, fullest first.
  std::vector<Queue> queues;
  std::vector<Replay> replays;
};

// A name that Client::Rebalance has found on a server that it does not belong on.
struct NameMove {
  std::string name;
  std::string from;  // The addresses of the two servers.
  std::string to;
  absl::Status status;  // Why it has not moved, if it has not.
};

// For Client::Rebalance.
struct RebalanceOptions {
  // Whether to only list the names that would move.
  bool dry_run = false;
  // Called for each name once its outcome is known.
  std::function<void(const NameMove&)> on_move;
  CallOptions call;  // For each call that it makes.
};

}  // namespace tdserve
