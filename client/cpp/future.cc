#include "tdserve/future.h"

#include "client/cpp/fiber.h"

namespace tdserve::internal {

bool FutureState::WaitFor(absl::Duration timeout) {
  const absl::MutexLock lock(mu_);
  return mu_.AwaitWithTimeout(absl::Condition(&is_done_), timeout);
}

absl::Status FutureState::Wait() {
  if (WaitFor(Fiber::IsOnSdkThread() ? absl::ZeroDuration() : absl::InfiniteDuration()))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      "Get would block one of the threads that run asynchronous calls; use Then or co_await there");
}

bool FutureState::RunOnFinish(Continuation& next) {
  const absl::MutexLock lock(mu_);
  if (!is_done_) std::swap(next_, next);
  return !is_done_;
}

void FutureState::Finish() {
  Continuation next;
  {
    const absl::MutexLock lock(mu_);
    is_done_ = true;
    std::swap(next_, next);
  }
  if (next) std::move(next)();
}

}  // namespace tdserve::internal
