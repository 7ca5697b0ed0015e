#include "client/cpp/fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include <absl/base/config.h>
#include <absl/time/clock.h>
#include <c10/core/StreamGuard.h>
#include <grpcpp/alarm.h>
#include <ucontext.h>

#include "core/base/check.h"
#include "core/base/errors.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif
#ifdef ABSL_HAVE_THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
#endif

namespace tdserve {
namespace {

// Each stack is two of the 65,530 mappings that Linux allows a process by default.
constexpr int kMaxFibers = 10'000;
constexpr unsigned kMaxThreads = 4;
// Only the pages that are touched take memory.
constexpr size_t kStackBytes = size_t{1} << 20;
constexpr size_t kGuardBytes = size_t{64} << 10;

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
std::atomic<int> fiber_count = 0;
thread_local Fiber* current_fiber = nullptr;
thread_local bool is_sdk_thread = false;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

}  // namespace

// The memory and the registers of a fiber, and switching to and from them. The sanitizers keep
// their own record of each stack, so they are told of every switch.
class Fiber::Stack {
 public:
  enum class Leaving : uint8_t { kForNow, kForGood };

  // Null if there is no memory.
  static std::unique_ptr<Stack> Make(void (*entry)()) {
    void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    std::unique_ptr<Stack> stack(new Stack(static_cast<char*>(memory)));
    if (mprotect(memory, kGuardBytes, PROT_NONE) != 0) return nullptr;
    stack->entry_ = entry;
    return stack;
  }

  ~Stack() {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
    __asan_unpoison_memory_region(bottom(), kStackBytes);  // Its first frames never return.
#endif
#ifdef ABSL_HAVE_THREAD_SANITIZER
    __tsan_destroy_fiber(tsan_fiber_);
#endif
    munmap(memory_, kGuardBytes + kStackBytes);
  }
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;

  // On the thread's stack. Returns once the fiber has left.
  void SwitchTo() {
    // Only now, so that the fiber gets this thread's signal mask and not its starter's.
    if (entry_ != nullptr) {
      getcontext(&own_);
      own_.uc_stack = {.ss_sp = bottom(), .ss_size = kStackBytes};
      makecontext(&own_, std::exchange(entry_, nullptr), 0);
    }
#ifdef ABSL_HAVE_THREAD_SANITIZER
    tsan_thread_ = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(tsan_fiber_, 0);
#endif
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
    void* frames = nullptr;
    __sanitizer_start_switch_fiber(&frames, bottom(), kStackBytes);
#endif
    swapcontext(&thread_, &own_);
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
    __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
#endif
  }

  // These two are called on this stack, and the first before anything else.
  void Arrive() {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
    __sanitizer_finish_switch_fiber(asan_frames_, &thread_bottom_, &thread_bytes_);
#endif
  }
  void Leave([[maybe_unused]] Leaving leaving) {
#ifdef ABSL_HAVE_THREAD_SANITIZER
    __tsan_switch_to_fiber(tsan_thread_, 0);
#endif
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
    __sanitizer_start_switch_fiber(leaving == Leaving::kForNow ? &asan_frames_ : nullptr,
                                   thread_bottom_, thread_bytes_);
#endif
    swapcontext(&own_, &thread_);
    Arrive();
  }

 private:
  explicit Stack(char* memory) : memory_(memory) {}
  char* bottom() const { return memory_ + kGuardBytes; }

  char* memory_;
  void (*entry_)() = nullptr;  // Until the first switch.
  ucontext_t own_{};
  ucontext_t thread_{};
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  void* asan_frames_ = nullptr;
  const void* thread_bottom_ = nullptr;
  size_t thread_bytes_ = 0;
#endif
#ifdef ABSL_HAVE_THREAD_SANITIZER
  void* tsan_fiber_ = __tsan_create_fiber(0);
  void* tsan_thread_ = nullptr;
#endif
};

Fiber::Fiber(Job job) : job_(std::move(job)) {}
Fiber::~Fiber() { --fiber_count; }

Fiber* Fiber::Current() { return current_fiber; }
bool Fiber::IsOnSdkThread() { return is_sdk_thread; }

absl::Status Fiber::Start(Job job) {
  // The threads last as long as the process, so that no exit has to wait for a call.
  static auto* const queues = [] {
    auto* made = new std::vector<grpc::CompletionQueue>(
        std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads));
    for (grpc::CompletionQueue& queue : *made) std::thread(Serve, &queue).detach();
    return made;
  }();
  static std::atomic<size_t> next_queue = 0;
  if (static const pid_t owner = getpid(); owner != getpid()) {
    return absl::FailedPreconditionError(
        "this process was forked from one that made asynchronous calls, and lacks their threads");
  }

  std::unique_ptr<Fiber> fiber(new Fiber(std::move(job)));
  if (++fiber_count > kMaxFibers) {
    return Error(Reason::kLimitExceeded, "this process has ", kMaxFibers,
                 " asynchronous calls under way, which is the limit");
  }
  fiber->stack_ = Stack::Make(Enter);
  if (fiber->stack_ == nullptr)
    return Error(Reason::kOutOfMemory, "there is no memory for an asynchronous call's stack");
  grpc::CompletionQueue* queue = fiber->queue_ = &(*queues)[next_queue++ % queues->size()];
  // An alarm that is destroyed rings at once. The thread that hears it owns the fiber.
  grpc::Alarm().Set(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), &fiber.release()->start_);
  return absl::OkStatus();
}

void Fiber::Serve(grpc::CompletionQueue* queue) {
  is_sdk_thread = true;
  void* tag = nullptr;
  for (bool succeeded = false; queue->Next(&tag, &succeeded);) {
    Event& event = *static_cast<Event*>(tag);
    event.succeeded = succeeded;
    Fiber* fiber = event.fiber;
    fiber->Resume();
    if (!fiber->is_done_) continue;
    auto then = std::move(fiber->job_.then);
    delete fiber;
    std::move(then)();
  }
}

void Fiber::Enter() {
  Fiber& fiber = *current_fiber;
  fiber.stack_->Arrive();
  std::exchange(fiber.job_.body, nullptr)();
  fiber.is_done_ = true;
  fiber.stack_->Leave(Stack::Leaving::kForGood);
}

void Fiber::Resume() {
  const c10::MultiStreamGuard streams(job_.streams);
  current_fiber = this;
  stack_->SwitchTo();
  current_fiber = nullptr;
}

bool Fiber::Await(Event& event) {
  TD_DCHECK(current_fiber == this && event.fiber == this) << "a fiber waits for its own events";
  while (!event.succeeded) stack_->Leave(Stack::Leaving::kForNow);
  return std::exchange(event.succeeded, std::nullopt).value_or(false);
}

bool Fiber::EndsWithin(const Event& event, absl::Duration timeout) {
  if (timeout == absl::InfiniteDuration()) return true;
  Event rung{this};
  grpc::Alarm alarm;
  alarm.Set(queue_, absl::ToChronoTime(absl::Now() + timeout), &rung);
  while (!event.succeeded && !rung.succeeded) stack_->Leave(Stack::Leaving::kForNow);
  alarm.Cancel();
  Await(rung);
  return event.succeeded.has_value();
}

void Fiber::Sleep(absl::Duration time, const std::stop_token& stop) {
  Event rung{this};
  grpc::Alarm alarm;
  alarm.Set(queue_, absl::ToChronoTime(absl::Now() + time), &rung);
  const std::stop_callback on_stop(stop, [&alarm] { alarm.Cancel(); });
  Await(rung);
}

}  // namespace tdserve
