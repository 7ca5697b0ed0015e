#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "core/base/errors.h"
#include "core/queue/queue.h"
#include "server/store/waiting_count.h"

namespace tdserve {

// A Queue as a server shares it. Thread-safe.
//
// Only the holder of the name's turn may call Change, so what it has prepared with Read is still
// right when it applies that. Preparing is where the time goes, and it keeps no reader out.
class LiveQueue {
 public:
  explicit LiveQueue(Queue queue)
      : settings_(queue.settings()),
        waiting_(settings_.consumers.size() + 1),
        queue_(std::move(queue)) {}

  const QueueSettings& settings() const { return settings_; }

  template <typename Reader>
  auto Read(const Reader& read) const ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::ReaderMutexLock lock(mu_);
    return read(queue_);
  }

  template <typename Changer>
  auto Change(const Changer& change) ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    return change(queue_);
  }

  absl::StatusOr<SavedQueue> Save() const {
    return CatchErrors([&] { return Read([](const Queue& queue) { return queue.Save(); }); });
  }

  using Waiting = WaitingCount::Token;
  Waiting NoteWaitingTaker(size_t consumer) { return waiting_[consumer].Add(); }
  Waiting NoteWaitingAppend() { return waiting_.back().Add(); }
  // For a call that waits for a group's timeout, which no write announces.
  Waiting NoteWaitingForTime() { return waiting_for_time_.Add(); }

  // As Queue::Count, with the waiting calls.
  QueueCounts Count(bool explains) const {
    QueueCounts counts = Read([&](const Queue& queue) { return queue.Count(explains); });
    for (size_t i = 0; i < counts.consumers.size(); ++i)
      counts.consumers[i].waiting_takers = waiting_[i].value();
    counts.waiting_appends = waiting_.back().value();
    return counts;
  }

  // Whether time has given it work, and no call of Tend is on its way yet. If so, one must follow.
  bool AskToTend(absl::Time now) {
    const auto has_expired = [&](const Queue& queue) { return queue.HasExpiredLease(now); };
    return !is_being_tended_ && (waiting_for_time_.value() > 0 || Read(has_expired)) &&
           !is_being_tended_.exchange(true);
  }
  void NoteTended() { is_being_tended_ = false; }

 private:
  const QueueSettings settings_;
  std::vector<WaitingCount> waiting_;  // For each consumer, and last the appends.
  WaitingCount waiting_for_time_;
  std::atomic<bool> is_being_tended_ = false;
  mutable absl::Mutex mu_;
  Queue queue_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tdserve
