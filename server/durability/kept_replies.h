#pragma once

#include <cstdint>
#include <deque>
#include <string_view>

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include "tdserve/v1/write_log.pb.h"

namespace tdserve {

// The replies that a retry may still ask for after a restart, so that a checkpoint can take them
// over from the log that it replaces. A caller makes one call at a time, or one round of a
// pipeline, so only its last counts.
//
// It has only those of logged writes. A restart undoes any other, whose retry must apply again.
// Thread-safe.
class KeptReplies {
 public:
  using Reply = v1::KeptReplies::Reply;

  // The number of the first call of this one's round; its own, if it came alone. The caller has had
  // the replies of all earlier calls.
  static uint64_t StartOfRound(std::string_view request_id, uint64_t call_number);

  // Ignores a call without a request id or a caller.
  void Add(Reply reply) ABSL_LOCKS_EXCLUDED(mu_);

  // Forgets what is too old at `now`. Unless that or Add changes something, the order stays the
  // same.
  v1::KeptReplies List(absl::Time now) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  // Of one caller, by rising number. Never empty.
  using Round = absl::InlinedVector<Reply, 1>;

  static void AddTo(Round& round, Reply reply);
  void Forget(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  absl::Mutex mu_;
  absl::flat_hash_map<uint64_t, Round> by_caller_ ABSL_GUARDED_BY(mu_);
  std::deque<Reply> without_caller_ ABSL_GUARDED_BY(mu_);  // Oldest first.
};

}  // namespace tdserve
