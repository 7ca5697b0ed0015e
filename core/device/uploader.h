#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "core/device/staging.h"

namespace tdserve {

// Writes bytes that arrive on the host into storages on the host or on one accelerator. Bytes for
// the accelerator fill a staging buffer, which is copied while the next one fills, so transfers
// follow the bytes and not the number of writes. Dropping it waits for the copies under way.
//
// The storages must be allocated before the first write. Methods throw what libtorch throws.
class Uploader {
 public:
  // May overwrite the padding, under kAlignment bytes, between this write and the last.
  void Write(const c10::Storage& storage, int64_t offset, std::string_view bytes);

  // Returns when all bytes have arrived, and gives up the staging buffers. More writes may follow.
  void Finish();

 private:
  // Staged bytes that are consecutive in their storage too.
  struct Run {
    c10::Storage storage;
    int64_t offset = 0;
    int64_t staged_at = 0;
    int64_t bytes = 0;
  };
  struct Stage {
    StagingBuffer buffer;
    std::unique_ptr<CopyStream::Batch> batch;
    std::vector<Run> runs;
  };

  void StartCopies();

  std::unique_ptr<CopyStream> stream_;
  Stage filling_;
  Stage copying_;
};

}  // namespace tdserve
