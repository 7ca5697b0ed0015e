#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "core/queue/queue.h"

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

  // Counts a call as waiting for as long as it lives, which this must outlive.
  using Waiting = std::shared_ptr<void>;
  Waiting NoteWaitingTaker(size_t consumer) { return Note(waiting_[consumer]); }
  Waiting NoteWaitingAppend() { return Note(waiting_.back()); }
  // For a call that waits for a group's timeout, which no write announces.
  Waiting NoteWaitingForTime() { return Note(waiting_for_time_); }

  // As Queue::Count, with the waiting calls.
  QueueCounts Count(bool explains) const {
    QueueCounts counts = Read([&](const Queue& queue) { return queue.Count(explains); });
    for (size_t i = 0; i < counts.consumers.size(); ++i)
      counts.consumers[i].waiting_takers = waiting_[i];
    counts.waiting_appends = waiting_.back();
    return counts;
  }

  // Whether time has given it work, and no call of Tend is on its way yet. If so, one must follow.
  bool AskToTend(absl::Time now) {
    const auto has_expired = [&](const Queue& queue) { return queue.HasExpiredLease(now); };
    return !is_being_tended_ && (waiting_for_time_ > 0 || Read(has_expired)) &&
           !is_being_tended_.exchange(true);
  }
  void NoteTended() { is_being_tended_ = false; }

 private:
  static Waiting Note(std::atomic<int64_t>& count) {
    ++count;
    return {&count, [](std::atomic<int64_t>* own) { --*own; }};
  }

  const QueueSettings settings_;
  std::vector<std::atomic<int64_t>> waiting_;  // For each consumer, and last the appends.
  std::atomic<int64_t> waiting_for_time_ = 0;
  std::atomic<bool> is_being_tended_ = false;
  mutable absl::Mutex mu_;
  Queue queue_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tdserve
