#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>
#include <absl/time/time.h>
#include <c10/core/Stream.h>
#include <grpcpp/completion_queue.h>

namespace tdserve {

// Runs the SDK's blocking code without blocking a thread, which is why each call is written once
// and yet has an Async form.
//
// A fiber is a stack of its own. It stays on one of a few threads, each of which serves a gRPC
// completion queue. Where a blocking call would wait for gRPC or sleep, a fiber's gives the thread
// back, and goes on when its event comes out of that queue. Other fibers run meanwhile, so it must
// not wait while it holds a lock, a thread-local scope or a caught exception.
//
// All but the static methods are for the fiber itself.
class Fiber {
 public:
  // The tag of one operation at a time on the fiber's queue. It must outlive that operation.
  struct Event {
    Fiber* fiber = nullptr;
    std::optional<bool> succeeded;  // Set once the operation has ended.
  };

  // Neither function may throw.
  struct Job {
    absl::AnyInvocable<void() &&> body;
    // Runs afterwards on the thread's own stack, once `body` has been destroyed.
    absl::AnyInvocable<void() &&> then;
    // They are current while `body` runs, so that its copies follow the caller's kernels.
    std::vector<c10::Stream> streams;
  };

  // Fails, and runs nothing, if too many are under way or there is no memory for a stack.
  static absl::Status Start(Job job);

  // Null unless this code runs on one.
  static Fiber* Current();
  static bool IsOnSdkThread();

  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  grpc::CompletionQueue* queue() const { return queue_; }

  // Waits for the event's operation, and returns whether it succeeded. The event is then free.
  bool Await(Event& event);
  // Returns whether the operation has ended within `timeout`. Either way, Await must follow.
  bool EndsWithin(const Event& event, absl::Duration timeout);
  void Sleep(absl::Duration time, const std::stop_token& stop);

 private:
  class Stack;

  explicit Fiber(Job job);
  static void Serve(grpc::CompletionQueue* queue);
  static void Enter();
  void Resume();

  Job job_;
  grpc::CompletionQueue* queue_ = nullptr;
  std::unique_ptr<Stack> stack_;
  Event start_{this};
  bool is_done_ = false;
};

}  // namespace tdserve
