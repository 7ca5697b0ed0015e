#include "core/device/uploader.h"

#include <algorithm>
#include <cstring>

#include "core/memory/memory.h"

namespace tdserve {

void Uploader::Write(const c10::Storage& storage, int64_t offset, std::string_view bytes) {
  if (bytes.empty()) return;
  if (storage.device().is_cpu()) {
    char* target = static_cast<char*>(storage.mutable_data()) + offset;
    if (target != bytes.data())
      std::memcpy(target, bytes.data(), bytes.size());  // Or read in place.
    return;
  }
  if (!stream_) {
    stream_ = std::make_unique<CopyStream>(storage.device());
    stream_->WaitForCompute();
  }
  while (!bytes.empty()) {
    if (!filling_.buffer) {
      filling_.buffer = stream_->TakeBuffer();
      filling_.batch = std::make_unique<CopyStream::Batch>();
    }
    std::vector<Run>& runs = filling_.runs;
    if (runs.empty()) filling_.batch->Wait();  // Its last use.
    const int64_t used = runs.empty() ? 0 : runs.back().staged_at + runs.back().bytes;
    const int64_t gap = runs.empty() ? -1 : offset - (runs.back().offset + runs.back().bytes);
    const bool extends = gap >= 0 && gap < kAlignment && runs.back().storage.is_alias_of(storage);
    const int64_t start = extends ? used + gap : used;
    if (start >= kChunkBytes) {
      StartCopies();
      continue;
    }
    const int64_t count = std::min(std::ssize(bytes), kChunkBytes - start);
    std::memcpy(filling_.buffer->mutable_data_ptr<uint8_t>() + start, bytes.data(), count);
    if (!extends) runs.push_back({storage, offset, start});
    runs.back().bytes = start + count - runs.back().staged_at;
    bytes.remove_prefix(count);
    offset += count;
    if (start + count == kChunkBytes) StartCopies();
  }
}

void Uploader::StartCopies() {
  for (const Run& run : filling_.runs) {
    filling_.batch->Add(ViewOf(filling_.buffer->storage(), at::kByte, run.staged_at, {run.bytes}),
                        ViewOf(run.storage, at::kByte, run.offset, {run.bytes}));
  }
  filling_.runs.clear();
  stream_->Start(*filling_.batch);
  std::swap(filling_, copying_);
}

void Uploader::Finish() {
  if (!filling_.runs.empty()) StartCopies();
  for (Stage* stage : {&filling_, &copying_}) {
    if (stage->batch) stage->batch->Wait();
    stage->buffer = {};
  }
}

}  // namespace tdserve
