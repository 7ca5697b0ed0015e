#pragma once

#include <utility>

#include <absl/synchronization/mutex.h>

#include "core/replay/replay.h"
#include "server/store/waiting_count.h"

namespace tdserve {

// A Replay as a server shares it. Only the Store reaches the Replay itself, while it has the name's
// turn. Any thread may call the public methods.
class LiveReplay {
 public:
  explicit LiveReplay(Replay replay) : replay_(std::move(replay)), counts_(replay_.Count()) {}

  const ReplaySettings& settings() const { return replay_.settings(); }

  ReplayCounts Count() const ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    ReplayCounts counts = counts_;
    counts.waiting_appends = waiting_appends_.value();
    counts.waiting_samples = waiting_samples_.value();
    return counts;
  }

  WaitingCount::Token NoteWaitingAppend() { return waiting_appends_.Add(); }
  WaitingCount::Token NoteWaitingSample() { return waiting_samples_.Add(); }

 private:
  friend class Store;

  void PublishCounts() ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    counts_ = replay_.Count();
  }

  Replay replay_;
  WaitingCount waiting_appends_;
  WaitingCount waiting_samples_;
  mutable absl::Mutex mu_;
  ReplayCounts counts_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tdserve
