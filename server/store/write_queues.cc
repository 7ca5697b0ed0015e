#include "server/store/write_queues.h"

#include <algorithm>
#include <utility>

#include "core/base/check.h"

namespace tdserve {

// Names are copied, because a write may end the call that owns them.
void WriteQueues::Run(std::string_view name, WorkerPool::Task write) {
  WithTurn(name, [this, name = std::string(name), write = std::move(write)]() mutable {
    std::exchange(write, nullptr)();
    PassOn(name);
  });
}

// Turns are taken in the order of the names, so no two writes can each hold what the other needs.
void WriteQueues::Run(std::string_view name, std::string_view other, WorkerPool::Task write) {
  TD_DCHECK(name != other) << "a write would wait for itself";
  const auto [first, second] = std::minmax(name, other);
  WithTurn(first, [this, first = std::string(first), second = std::string(second),
                   write = std::move(write)]() mutable {
    Run(second, [this, first = std::move(first), write = std::move(write)]() mutable {
      std::exchange(write, nullptr)();
      PassOn(first);
    });
  });
}

int64_t WriteQueues::parked_count() {
  const absl::MutexLock lock(mu_);
  return parked_count_;
}

void WriteQueues::WithTurn(std::string_view name, WorkerPool::Task task) {
  {
    const absl::MutexLock lock(mu_);
    if (const auto [queue, is_free] = parked_.try_emplace(name); !is_free) {
      queue->second.push_back(std::move(task));
      ++parked_count_;
      return;
    }
  }
  std::move(task)();
}

void WriteQueues::PassOn(std::string_view name) {
  if (waitlists_ != nullptr) waitlists_->RetryAfterChanges(name);
  WorkerPool::Task next;
  {
    const absl::MutexLock lock(mu_);
    const auto queue = parked_.find(name);
    TD_DCHECK(queue != parked_.end()) << "a name keeps its queue while it is being written";
    if (queue->second.empty()) return parked_.erase(queue);
    next = std::move(queue->second.front());
    queue->second.pop_front();
    --parked_count_;
  }
  // Through the pool and not in a loop here, so that a busy name takes turns with other calls.
  workers_.Post(std::move(next));
}

}  // namespace tdserve
