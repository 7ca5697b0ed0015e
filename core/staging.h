#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

// What uploads and downloads share: pinned buffers, and the stream that their copies run on.

namespace tdserve {

// The size of a staging buffer.
inline constexpr int64_t kChunkBytes = int64_t{2} << 20;

// Each leaf in a payload, and in a block of packed leaves, starts at a multiple of this.
inline constexpr int64_t kAlignment = 16;
constexpr int64_t AlignUp(int64_t offset) {
  return (offset + kAlignment - 1) / kAlignment * kAlignment;
}

// kChunkBytes of host memory. A pinned one returns to its pool when the last reference goes.
using StagingBuffer = std::shared_ptr<const at::Tensor>;

// The number of pinned buffers that are out of the process's pool.
int PinnedBuffersInUse();

// One call's asynchronous copies between the host and one accelerator. Not thread-safe. Methods
// throw what libtorch throws.
class CopyStream {
 public:
  // A batch of copies. It keeps both ends of each referenced, and waits for them if it is dropped.
  class Batch {
   public:
    explicit Batch(c10::DeviceType type) : done_(type) {}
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
    c10::Event done_;
    bool running_ = false;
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
  std::vector<std::weak_ptr<const at::Tensor>> pinned_;
};

}  // namespace tdserve
