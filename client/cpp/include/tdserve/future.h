#pragma once

#include <coroutine>
#include <memory>
#include <stop_token>
#include <type_traits>
#include <utility>

#include <absl/functional/any_invocable.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

namespace tdserve {

namespace internal {

template <typename Result>
struct Promise;

// What a Future shares with its call, apart from the result. Thread-safe.
class FutureState {
 public:
  using Continuation = absl::AnyInvocable<void() &&>;

  std::stop_token stop_token() const { return stop_.get_token(); }
  void Cancel() { stop_.request_stop(); }

  bool WaitFor(absl::Duration timeout) ABSL_LOCKS_EXCLUDED(mu_);
  // Waits without end, unless that could keep the call itself from running.
  absl::Status Wait();

  // Has Finish run `next`, which may be null, in place of any earlier one. If the call is done
  // already, it leaves `next` alone and returns false.
  bool RunOnFinish(Continuation& next) ABSL_LOCKS_EXCLUDED(mu_);
  // Call it once, after the result has been stored.
  void Finish() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  std::stop_source stop_;
  absl::Mutex mu_;
  bool is_done_ ABSL_GUARDED_BY(mu_) = false;
  Continuation next_ ABSL_GUARDED_BY(mu_);
};

}  // namespace internal

// A call that is under way, from a method whose name ends in Async. That method does what the one
// without Async does, but copies its arguments and returns at once. The call holds no thread while
// it waits. Tensors are shared, not copied, so do not write to them until the call is done.
//
// Take the result once, in one of three ways:
//
//   absl::StatusOr<TensorDict> td = remote.FetchAsync().Get();             // Blocks.
//   remote.FetchAsync().Then([](absl::StatusOr<TensorDict> td) { ... });   // Calls back.
//   absl::StatusOr<TensorDict> td = co_await remote.FetchAsync();          // In any coroutine.
//
// The calls of a process share up to four threads of the SDK. Callbacks, `on_progress` and resumed
// coroutines run on those, so they should not block, and must not throw. At most 10,000 calls may
// be under way; a further one fails with kLimitExceeded. They all travel over gRPC.
//
// Cancel, or a stop through CallOptions::stop_token, ends the call in one of three ways:
//  - With CANCELLED. It has changed nothing, and has left no result or lease on the server.
//  - With its normal result, if it was too late to stop it.
//  - With kUnknownOutcome, if it writes and the server could not say within five seconds which of
//    the two it was.
// So to lose no rows, follow the Cancel of a take with Get, and do not just drop its Future. A
// sample that was stopped may still count against a replay buffer's `samples_per_insert`.
//
// To end a coroutine that awaits a call, stop the call and let it resume. Destroying it instead is
// a race with the end of the call.
//
// A Future is for one thread at a time, but any thread may call Cancel meanwhile. One that has been
// moved from may only be destroyed or assigned to.
template <typename T>
class [[nodiscard]] Future {
 public:
  using Result = std::conditional_t<std::is_void_v<T>, absl::Status, absl::StatusOr<T>>;

  Future(Future&& other) noexcept = default;
  Future& operator=(Future other) noexcept {
    std::swap(state_, other.state_);
    std::swap(is_detached_, other.is_detached_);
    return *this;
  }
  // Cancels the call, unless Then has been given a callback for it. It does not wait.
  ~Future() {
    if (state_ == nullptr || is_detached_) return;
    internal::FutureState::Continuation none;  // In place of a coroutine that is being destroyed.
    if (state_->RunOnFinish(none)) state_->Cancel();
  }

  bool is_done() const { return state_->WaitFor(absl::ZeroDuration()); }

  // Blocks until the call is done or `timeout` has passed, and returns whether it is done.
  bool WaitFor(absl::Duration timeout) const { return state_->WaitFor(timeout); }

  // Asks the call to stop, without waiting for it.
  void Cancel() const { state_->Cancel(); }

  // Blocks until the call is done, and returns its result. Fails with FAILED_PRECONDITION if the
  // result has been taken, or if this would block one of the SDK's own threads.
  Result Get() {
    if (is_detached_) return State::Taken();
    if (absl::Status waited = state_->Wait(); !waited.ok()) return waited;
    return state_->Take();
  }

  // Has `callback` called with the result: in this thread if the call is done, and otherwise in one
  // of the SDK's. The call goes on even if this Future is destroyed.
  void Then(absl::AnyInvocable<void(Result) &&> callback) {
    if (std::exchange(is_detached_, true)) return std::move(callback)(State::Taken());
    internal::FutureState::Continuation next = [state = state_,
                                                callback = std::move(callback)]() mutable {
      std::move(callback)(state->Take());
    };
    if (!state_->RunOnFinish(next)) std::move(next)();
  }

  // For co_await.
  // NOLINTBEGIN(readability-identifier-naming)
  bool await_ready() const { return is_detached_ || is_done(); }
  bool await_suspend(std::coroutine_handle<> waiting) {
    internal::FutureState::Continuation resume = [waiting] { waiting.resume(); };
    // A copy, because the coroutine may have destroyed this Future before RunOnFinish returns.
    return std::shared_ptr(state_)->RunOnFinish(resume);
  }
  Result await_resume() { return Get(); }
  // NOLINTEND(readability-identifier-naming)

 private:
  friend struct internal::Promise<Result>;

  struct State : internal::FutureState {
    static absl::Status Taken() {
      return absl::FailedPreconditionError("the result of this call has been taken already");
    }
    Result Take() { return std::exchange(result, Taken()); }

    Result result;  // The call's until Finish.
  };

  explicit Future(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
  bool is_detached_ = false;
};

}  // namespace tdserve
