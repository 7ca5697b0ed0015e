#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include "core/device/device_event.h"

// What uploads and downloads share: pinned buffers, and the stream that their copies run on.

namespace tdserve {

// The size of a staging buffer.
inline constexpr int64_t kChunkBytes = int64_t{2} << 20;

// Each leaf in a payload, and in a block of packed leaves, starts at a multiple of this.
inline constexpr int64_t kAlignment = 16;
constexpr int64_t AlignUp(int64_t offset) {
  return (offset + kAlignment - 1) / kAlignment * kAlignment;
}

// kChunkBytes of host memory, or none. A pinned one returns to the process's pool when its last
// copy and its last loan have gone.
class StagingBuffer {
 public:
  using Loan = std::shared_ptr<const void>;

  explicit operator bool() const { return memory_ != nullptr; }
  const at::Tensor* operator->() const { return memory_.get(); }

  // Keeps the bytes for a receiver, who may hold them for as long as it likes. Pinned loans have
  // a limit of their own, so that receivers cannot starve transfers; past it this returns null.
  Loan Lend() const;

 private:
  friend class CopyStream;

  std::shared_ptr<const void> in_use_;  // Its place among the buffers in use; null if pageable.
  std::shared_ptr<const at::Tensor> memory_;
};

// The number of pinned buffers that transfers hold. Loans are not counted.
int PinnedBuffersInUse();

// Hands out, in turn, the streams on which copies to and from an accelerator run.
c10::Stream NextCopyStream(c10::Device device);

// One call's asynchronous copies between the host and one accelerator. Not thread-safe. Methods
// throw what libtorch throws.
class CopyStream {
 public:
  // A batch of copies. It keeps both ends of each referenced, and waits for them if it is dropped.
  class Batch {
   public:
    Batch() = default;
    ~Batch();
    Batch(const Batch&) = delete;
    Batch& operator=(const Batch&) = delete;

    void Add(at::Tensor from, at::Tensor to) {
      copies_.emplace_back(std::move(from), std::move(to));
    }
    void Wait();

   private:
    friend class CopyStream;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
    std::unique_ptr<DeviceEvent> done_;  // Null unless it is running.
  };

  explicit CopyStream(c10::Device device);

  // Pinned, unless the pool is empty or this call has two already.
  StagingBuffer TakeBuffer();

  // Orders later copies after what the compute stream has been given so far. Needed after an
  // allocation too: the allocator hands out memory that queued kernels still use.
  void WaitForCompute();

  void Start(Batch& batch);

 private:
  c10::Stream stream_;
  std::vector<std::weak_ptr<const void>> pinned_;
};

}  // namespace tdserve
