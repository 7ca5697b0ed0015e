#include "core/device/staging.h"

#include <atomic>
#include <map>

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty.h>
#include <absl/synchronization/mutex.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include "core/memory/memory.h"

namespace tdserve {
namespace {

constexpr int kMaxPinnedInUse = 64;
constexpr int kMaxPinnedLoans = 32;
constexpr size_t kMaxPinnedPerCall = 2;

constinit std::atomic<int> pinned_in_use = 0;
constinit std::atomic<int> pinned_loans = 0;

// Adds one to `count` for as long as the result lives, and keeps `held` as long. Null at `most`.
std::shared_ptr<const void> TakeOne(std::atomic<int>& count, int most,
                                    std::shared_ptr<const void> held = nullptr) {
  int taken = count;
  do {
    if (taken == most) return nullptr;
  } while (!count.compare_exchange_weak(taken, taken + 1));
  return {&count, [held = std::move(held)](std::atomic<int>* counter) mutable {
            held.reset();
            --*counter;
          }};
}

// Pinning takes milliseconds, so buffers are kept for good. The two limits above bound them.
class PinnedPool {
 public:
  static PinnedPool& Get() {
    static auto* const pool = new PinnedPool;
    return *pool;
  }

  std::shared_ptr<const at::Tensor> Take(c10::Device device) {
    const c10::DeviceType type = device.type();
    at::Tensor buffer = TakeIdle(type);
    if (!buffer.defined()) {
      const c10::DeviceGuard guard(device);  // Pinning starts a context on the current device.
      // TensorOptions::pinned_memory would pin for one accelerator only, perhaps not this one.
      buffer = ViewOf(c10::Storage({}, kChunkBytes, at::getHostAllocator(type)), at::kByte, 0,
                      {kChunkBytes});
    }
    return {new at::Tensor(std::move(buffer)), [this, type](at::Tensor* held) {
              const std::unique_ptr<at::Tensor> owned(held);
              const absl::MutexLock lock(mu_);
              idle_[type].push_back(std::move(*owned));
            }};
  }

 private:
  at::Tensor TakeIdle(c10::DeviceType type) {
    const absl::MutexLock lock(mu_);
    std::vector<at::Tensor>& idle = idle_[type];
    if (idle.empty()) return {};
    at::Tensor buffer = std::move(idle.back());
    idle.pop_back();
    return buffer;
  }

  absl::Mutex mu_;
  std::map<c10::DeviceType, std::vector<at::Tensor>> idle_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

StagingBuffer::Loan StagingBuffer::Lend() const {
  return in_use_ ? TakeOne(pinned_loans, kMaxPinnedLoans, memory_) : memory_;
}

int PinnedBuffersInUse() { return pinned_in_use; }

CopyStream::Batch::~Batch() {
  try {
    Wait();
  } catch (...) {  // NOLINT(bugprone-empty-catch): a failed device copies nothing any more.
  }
}

void CopyStream::Batch::Wait() {
  if (const std::unique_ptr<DeviceEvent> done = std::move(done_)) done->Wait();
  copies_.clear();
}

c10::Stream NextCopyStream(c10::Device device) {
  const c10::DeviceGuard guard(device);  // The pool's first use starts the current device.
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

CopyStream::CopyStream(c10::Device device) : stream_(NextCopyStream(device)) {}

StagingBuffer CopyStream::TakeBuffer() {
  std::erase_if(pinned_, [](const auto& in_use) { return in_use.expired(); });
  StagingBuffer buffer;
  if (pinned_.size() < kMaxPinnedPerCall) buffer.in_use_ = TakeOne(pinned_in_use, kMaxPinnedInUse);
  if (buffer.in_use_) {
    buffer.memory_ = PinnedPool::Get().Take(stream_.device());
    pinned_.push_back(buffer.in_use_);
  } else {
    buffer.memory_ = std::make_shared<const at::Tensor>(at::empty({kChunkBytes}, at::kByte));
  }
  return buffer;
}

void CopyStream::WaitForCompute() {
  DeviceEvent(c10::impl::VirtualGuardImpl(stream_.device_type()).getStream(stream_.device()))
      .Precede(stream_);
}

void CopyStream::Start(Batch& batch) {
  const c10::StreamGuard guard(stream_);
  try {
    for (const auto& [from, to] : batch.copies_) to.copy_(from, /*non_blocking=*/true);
    batch.done_ = std::make_unique<DeviceEvent>(stream_);
  } catch (...) {
    stream_.synchronize();
    throw;
  }
}

}  // namespace tdserve
