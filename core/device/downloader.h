#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include <absl/status/status.h>
#include <absl/strings/cord.h>
#include <absl/types/span.h>

#include "core/device/staging.h"
#include "core/memory/memory.h"

namespace tdserve {

// Reads tensors on any device as one stream of row-major bytes on the host, a chunk at a time.
// Large host tensors are not copied: the chunks refer to them and keep them alive. Each kChunkBytes
// from an accelerator take one transfer, however many tensors they cover, and the next is under way
// while the caller sends these. Dropping it waits for that one. Chunks refer to the staging buffers
// too, as long as those can be lent.
class Downloader {
 public:
  // Puts `tensors`, which have one dtype, one after the other at `offset`, which must be at least
  // size(). A gap reads as zeros. Copies those that are not contiguous.
  absl::Status Append(absl::Span<const at::Tensor> tensors, int64_t offset);

  int64_t size() const { return size_; }
  bool done() const { return position_ == size_; }

  // The next bytes, at most kChunkBytes. Throws what libtorch throws.
  absl::Cord Next();

  // Gives up the pinned buffers until the next call of Next. Throws what libtorch throws.
  void Pause();

 private:
  struct Range {
    Range TakeFront(int64_t count);

    c10::Storage storage;
    int64_t from = 0;  // In the storage; once staged, in the window's buffer.
    int64_t at = 0;    // In the stream.
    int64_t bytes = 0;
  };
  // Consecutive ranges whose bytes from the accelerator fit one staging buffer.
  struct Window {
    std::deque<Range> ranges;
    StagingBuffer buffer;
    StagingBuffer::Loan loan;  // Of `buffer`, once a chunk refers to it.
    ScratchCharge packed;      // For the batch's source, if it is a copy.
    std::unique_ptr<CopyStream::Batch> batch;
  };

  static at::Tensor Pack(const std::vector<Range*>& ranges, ScratchCharge& charge);
  void AppendPlain(const at::Tensor& tensor);
  Window StartWindow();
  void StartCopy(Window& window, const std::vector<Range*>& on_device);

  std::deque<Range> ranges_;
  int64_t size_ = 0;
  int64_t position_ = 0;
  std::optional<c10::Device> accelerator_;
  std::unique_ptr<CopyStream> stream_;
  Window current_;
  Window ahead_;
};

}  // namespace tdserve
