#pragma once

#include <cstdint>

#include <absl/cleanup/cleanup.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>

namespace tdserve {

// Gives a checkpoint a moment at which no write is between its place in the log and its commit.
// Thread-safe.
//
// Unlike a reader-writer lock, it does not keep all writes waiting behind one that takes long. It
// opens again if those inside do not soon leave, and tries later with more patience.
class CommitGate {
 public:
  void Enter() ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_, absl::Condition(&is_open_));
    ++inside_;
  }
  void Leave() ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    --inside_;
  }

  // Nobody is inside while the outcome lives. For one thread at a time.
  auto Close() ABSL_LOCKS_EXCLUDED(mu_) {
    for (absl::Duration patience = absl::Milliseconds(10); !TryToClose(patience); patience *= 2)
      absl::SleepFor(patience);
    return absl::Cleanup([this] {
      const absl::MutexLock lock(mu_);
      is_open_ = true;
    });
  }

 private:
  bool TryToClose(absl::Duration patience) ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    is_open_ = false;
    is_open_ = !mu_.AwaitWithTimeout(absl::Condition(this, &CommitGate::IsEmpty), patience);
    return !is_open_;
  }
  bool IsEmpty() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return inside_ == 0; }

  absl::Mutex mu_;
  bool is_open_ ABSL_GUARDED_BY(mu_) = true;
  int64_t inside_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tdserve
