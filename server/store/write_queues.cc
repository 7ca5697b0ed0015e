#include "server/store/write_queues.h"

#include <utility>

#include "core/base/check.h"

namespace tdserve {

void WriteQueues::Run(std::string_view name, WorkerPool::Task write) {
  {
    const absl::MutexLock lock(mu_);
    if (const auto [queue, is_free] = parked_.try_emplace(name); !is_free) {
      queue->second.push_back(std::move(write));
      ++parked_count_;
      return;
    }
  }
  // The name is copied, because the write may end the call that owns it.
  RunAndPassOn(std::string(name), std::move(write));
}

int64_t WriteQueues::parked_count() {
  const absl::MutexLock lock(mu_);
  return parked_count_;
}

void WriteQueues::RunAndPassOn(std::string name, WorkerPool::Task write) {
  std::exchange(write, nullptr)();
  {
    const absl::MutexLock lock(mu_);
    const auto queue = parked_.find(name);
    TD_DCHECK(queue != parked_.end()) << "a name keeps its queue while it is being written";
    if (queue->second.empty()) return parked_.erase(queue);
    write = std::move(queue->second.front());
    queue->second.pop_front();
    --parked_count_;
  }
  // Through the pool and not in a loop here, so that a busy name takes turns with other calls.
  workers_.Post([this, name = std::move(name), write = std::move(write)]() mutable {
    RunAndPassOn(std::move(name), std::move(write));
  });
}

}  // namespace tdserve
