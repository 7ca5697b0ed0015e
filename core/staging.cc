#include "core/staging.h"

#include <map>

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty.h>
#include <absl/synchronization/mutex.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include "core/memory.h"

namespace tdserve {
namespace {

constexpr int kMaxPinnedBuffers = 64;
constexpr size_t kMaxPinnedPerCall = 2;

class PinnedPool {
 public:
  static PinnedPool& Get() {
    static auto* const pool = new PinnedPool;
    return *pool;
  }

  // Null if all are in use.
  StagingBuffer Take(c10::DeviceType type) {
    at::Tensor buffer;
    {
      const absl::MutexLock lock(mu_);
      if (in_use_ == kMaxPinnedBuffers) return nullptr;
      ++in_use_;
      if (std::vector<at::Tensor>& idle = idle_[type]; !idle.empty()) {
        buffer = std::move(idle.back());
        idle.pop_back();
      }
    }
    const std::shared_ptr<at::Tensor> lease(
        new at::Tensor(std::move(buffer)), [this, type](at::Tensor* held) {
          Return(type, std::move(*std::unique_ptr<at::Tensor>(held)));
        });
    if (!lease->defined()) {
      // TensorOptions::pinned_memory would pin for one accelerator only, perhaps not this one.
      *lease = ViewOf(c10::Storage({}, kChunkBytes, at::getHostAllocator(type)), at::kByte, 0,
                      {kChunkBytes});
    }
    return lease;
  }

  int in_use() {
    const absl::MutexLock lock(mu_);
    return in_use_;
  }

 private:
  void Return(c10::DeviceType type, at::Tensor buffer) {
    const absl::MutexLock lock(mu_);
    --in_use_;
    if (buffer.defined()) idle_[type].push_back(std::move(buffer));
  }

  absl::Mutex mu_;
  std::map<c10::DeviceType, std::vector<at::Tensor>> idle_ ABSL_GUARDED_BY(mu_);
  int in_use_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace

int PinnedBuffersInUse() { return PinnedPool::Get().in_use(); }

CopyStream::Batch::~Batch() {
  try {
    Wait();
  } catch (...) {  // NOLINT(bugprone-empty-catch): a failed device copies nothing any more.
  }
}

void CopyStream::Batch::Wait() {
  if (std::exchange(running_, false)) done_.synchronize();
  copies_.clear();
}

CopyStream::CopyStream(c10::Device device)
    : stream_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)) {}

StagingBuffer CopyStream::TakeBuffer() {
  std::erase_if(pinned_, [](const auto& buffer) { return buffer.expired(); });
  if (pinned_.size() < kMaxPinnedPerCall) {
    const c10::DeviceGuard guard(stream_.device());  // Pinning would start a context on device 0.
    if (StagingBuffer buffer = PinnedPool::Get().Take(stream_.device_type())) {
      pinned_.push_back(buffer);
      return buffer;
    }
  }
  return std::make_shared<const at::Tensor>(at::empty({kChunkBytes}, at::kByte));
}

void CopyStream::WaitForCompute() {
  c10::Event computed(stream_.device_type());
  computed.record(c10::impl::VirtualGuardImpl(stream_.device_type()).getStream(stream_.device()));
  computed.block(stream_);
}

void CopyStream::Start(Batch& batch) {
  const c10::StreamGuard guard(stream_);
  try {
    for (const auto& [from, to] : batch.copies_) to.copy_(from, /*non_blocking=*/true);
    batch.done_.record(stream_);
  } catch (...) {
    stream_.synchronize();
    throw;
  }
  batch.running_ = true;
}

}  // namespace tdserve
