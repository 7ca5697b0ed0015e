#pragma once

#include <cstddef>
#include <deque>
#include <thread>
#include <vector>

#include <absl/functional/any_invocable.h>
#include <absl/synchronization/mutex.h>

namespace tdserve {

// The threads that ServerOptions::workers stands for.
int CountWorkers(int requested);

// A fixed number of threads that run tasks in order of arrival. gRPC's reactions must not block, so
// all work that can goes here. Thread-safe. The destructor runs the tasks that are left.
class WorkerPool {
 public:
  using Task = absl::AnyInvocable<void() &&>;

  WorkerPool(int threads, size_t max_queued);
  ~WorkerPool();
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;

  // Whether new calls should be refused. Calls under way queue one task at a time, so with that the
  // queue is bounded.
  bool IsFull() ABSL_LOCKS_EXCLUDED(mu_);

  void Post(Task task) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  void RequestStop() ABSL_LOCKS_EXCLUDED(mu_);

  // Empty when it is time to stop.
  Task Take() ABSL_LOCKS_EXCLUDED(mu_);

  const size_t max_queued_;
  absl::Mutex mu_;
  absl::CondVar changed_;
  std::deque<Task> queue_ ABSL_GUARDED_BY(mu_);
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace tdserve
