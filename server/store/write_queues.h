#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include "server/runtime/worker_pool.h"
#include "server/store/waitlists.h"

namespace tdserve {

// Runs the writes to each name one at a time, in order of arrival, without a thread waiting for
// any. So however many clients write one name, they hold one worker between them.
//
// A name has a queue exactly while a write has its turn.
// Thread-safe. It must outlive the pool.
class WriteQueues {
 public:
  // Each turn ends with the name's waitlist, if there are any.
  explicit WriteQueues(WorkerPool& workers, Waitlists* waitlists = nullptr)
      : workers_(workers), waitlists_(waitlists) {}

  // Runs `write`, which must not throw, on this thread if the name is free. Otherwise it parks it
  // and returns at once, and a worker runs it when its turn comes.
  void Run(std::string_view name, WorkerPool::Task write) ABSL_LOCKS_EXCLUDED(mu_);

  // Likewise for a write to two different names, which runs when it has the turn of both.
  void Run(std::string_view name, std::string_view other, WorkerPool::Task write)
      ABSL_LOCKS_EXCLUDED(mu_);

  int64_t parked_count() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  // Runs `task` once it has the name's turn, which it or a later task must pass on.
  void WithTurn(std::string_view name, WorkerPool::Task task) ABSL_LOCKS_EXCLUDED(mu_);
  void PassOn(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  WorkerPool& workers_;
  Waitlists* waitlists_;
  absl::Mutex mu_;
  absl::flat_hash_map<std::string, std::deque<WorkerPool::Task>> parked_ ABSL_GUARDED_BY(mu_);
  int64_t parked_count_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tdserve
