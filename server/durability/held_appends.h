#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>

#include "proto/codec/dense_rows.h"
#include "server/durability/log_reader.h"

namespace tdserve {

// Holds back the small appends that follow each other in a log, and has those to one name redone as
// one large append. Redoing a write costs some microseconds whatever its size, in which a disk
// reads dozens of small ones.
//
// That gives the same rows, ids and version, but no reply for each. So those whose replies a retry
// may still ask for are redone alone: of each caller, the last call or round that is held. Appends
// to different names do not affect each other, and may change places. Not thread-safe.
class HeldAppends {
 public:
  explicit HeldAppends(const LogReading& reading) : reading_(reading) {}

  // Says whether it has taken the write that `frame` begins, whose bytes must then last until
  // Flush. `message` is the frame's, and `before` is how far the log had been read without it.
  bool Hold(const v1::LogFrame& message, const FrameBytes& frame, const LogProgress& before);

  // Applies all that it holds. If any fail, `progress` goes back to before the first of those.
  absl::Status Flush(LogProgress& progress);

 private:
  // Appends to one name, with no other write to it between them, which differ only in their rows.
  struct Run {
    size_t number;  // They rise in the order of their first appends.
    std::string method;
    std::string request;
    bool on_host;
    const DenseRows* rows;
  };
  struct Append {
    size_t run_number;
    FrameBytes frame;
    const DenseRows* rows;
    LogProgress before;
    bool has_request_id;
    bool has_caller;
    uint64_t caller;  // The hash of its name.
    uint64_t call_number;
  };

  // These two give null for an append that cannot be joined.
  const DenseRows* RowsOf(const v1::LogFrame& message, const FrameBytes& frame);
  const Run* RunFor(const v1::LoggedWrite& write, const DenseRows& rows);

  bool NeedsReply(const Append& append) const;
  // How many of the first can be redone as one.
  size_t CountJoinable(absl::Span<const Append> appends) const;
  absl::Status ApplyAll(LogProgress& progress) const;
  absl::Status ApplyAsOne(absl::Span<const Append> appends) const;

  const LogReading& reading_;
  std::vector<Append> appends_;
  size_t run_count_ = 0;
  absl::flat_hash_map<std::string, Run> last_runs_;       // By name.
  absl::flat_hash_map<uint64_t, uint64_t> round_starts_;  // Of each caller's last.
  // By the bytes of a value's entries, which mostly repeat.
  absl::node_hash_map<std::string, std::optional<DenseRows>> known_rows_;
  size_t known_bytes_ = 0;
};

}  // namespace tdserve
