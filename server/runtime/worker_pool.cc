#include "server/runtime/worker_pool.h"

#include <algorithm>
#include <utility>

namespace tdserve {

int CountWorkers(int requested) {
  return requested > 0 ? requested
                       : std::max(4, static_cast<int>(std::thread::hardware_concurrency()));
}

WorkerPool::WorkerPool(int threads, size_t max_queued) : max_queued_(max_queued) {
  try {
    for (int i = 0; i < threads; ++i) {
      threads_.emplace_back([this] {
        while (Task task = Take()) std::move(task)();
      });
    }
  } catch (...) {
    RequestStop();  // Or joining those that have started would never end.
    throw;
  }
}

WorkerPool::~WorkerPool() { RequestStop(); }

void WorkerPool::RequestStop() {
  const absl::MutexLock lock(mu_);
  stopping_ = true;
  changed_.SignalAll();
}

bool WorkerPool::IsFull() {
  const absl::MutexLock lock(mu_);
  return queue_.size() >= max_queued_;
}

void WorkerPool::Post(Task task) {
  const absl::MutexLock lock(mu_);
  queue_.push_back(std::move(task));
  changed_.Signal();
}

WorkerPool::Task WorkerPool::Take() {
  const absl::MutexLock lock(mu_);
  while (queue_.empty() && !stopping_) changed_.Wait(&mu_);
  if (queue_.empty()) return nullptr;
  Task task = std::move(queue_.front());
  queue_.pop_front();
  return task;
}

}  // namespace tdserve
