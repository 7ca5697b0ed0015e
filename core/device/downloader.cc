#include "core/device/downloader.h"

#include <algorithm>
#include <cstring>

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "core/base/errors.h"
#include "core/device/bulk_copy.h"
#include "core/memory/memory.h"

namespace tdserve {
namespace {

// Twice as much falls out of the cache between the copies that grpcio makes, and holds up small
// calls on the same connection; half as much costs more in calls.
constexpr int64_t kMessageBytes = kChunkBytes / 2;

// Below this, copying costs less than a reference does further down.
constexpr int64_t kMinReferencedBytes = int64_t{32} << 10;

// Up to here at::cat, which needs no indices from the host, takes only a few launches.
constexpr size_t kMaxConcatenatedRanges = 2048;

absl::StatusOr<at::Tensor> Concatenate(absl::Span<const at::Tensor> tensors) {
  int64_t elements = 0;
  for (const at::Tensor& tensor : tensors) elements += tensor.numel();
  TD_ASSIGN_OR_RETURN(at::Tensor joined,
                      Allocate({elements}, tensors[0].scalar_type(), tensors[0].device()));
  return CatchErrors([&]() -> absl::StatusOr<at::Tensor> {
    BulkCopy copy(joined);
    int64_t offset = 0;
    for (const at::Tensor& tensor : tensors) {
      copy.Add(tensor, Region::Contiguous(tensor.sizes(), offset));
      offset += tensor.numel();
    }
    copy.Flush();
    return joined;
  });
}

}  // namespace

Downloader::Range Downloader::Range::TakeFront(int64_t count) {
  bytes -= count;
  return {storage, std::exchange(from, from + count), std::exchange(at, at + count), count};
}

absl::Status Downloader::Append(absl::Span<const at::Tensor> tensors, int64_t offset) {
  if (std::ranges::none_of(tensors, &at::Tensor::numel)) return absl::OkStatus();
  size_ = offset;
  at::Tensor joined;
  if (!std::ranges::all_of(tensors, IsPlain)) {
    TD_ASSIGN_OR_RETURN(joined, Concatenate(tensors));
    tensors = {&joined, 1};
  }
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_cpu() && !accelerator_) accelerator_ = tensor.device();
    if (tensor.is_cpu() || tensor.device() == accelerator_) {
      AppendPlain(tensor);
    } else {
      TD_ASSIGN_OR_RETURN(const at::Tensor on_host, CopyTo(tensor, at::kCPU));
      AppendPlain(on_host);
    }
  }
  return absl::OkStatus();
}

void Downloader::AppendPlain(const at::Tensor& tensor) {
  const auto bytes = static_cast<int64_t>(tensor.nbytes());
  if (bytes == 0) return;
  const int64_t from = tensor.storage_offset() * tensor.element_size();
  Range* last = ranges_.empty() ? nullptr : &ranges_.back();
  if (last != nullptr && last->storage.is_alias_of(tensor.storage()) &&
      last->from + last->bytes == from && last->at + last->bytes == size_) {
    last->bytes += bytes;
  } else {
    ranges_.push_back({tensor.storage(), from, size_, bytes});
  }
  size_ += bytes;
}

Downloader::Window Downloader::StartWindow() {
  Window window;
  std::vector<Range*> on_device;
  for (int64_t room = kChunkBytes; !ranges_.empty() && room > 0;) {
    Range& range = ranges_.front();
    const bool staged = !range.storage.device().is_cpu();
    const int64_t bytes = staged ? std::min(range.bytes, room) : range.bytes;
    window.ranges.push_back(range.TakeFront(bytes));
    if (range.bytes == 0) ranges_.pop_front();
    if (!staged) continue;
    on_device.push_back(&window.ranges.back());
    room -= bytes;
  }
  if (!on_device.empty()) StartCopy(window, on_device);
  return window;
}

// The ranges' bytes as one tensor on their device. Leaves each `from` counting from its start.
at::Tensor Downloader::Pack(const std::vector<Range*>& ranges, ScratchCharge& charge) {
  const Range first = *ranges.front();
  const int64_t span = ranges.back()->from + ranges.back()->bytes - first.from;
  const auto apart = [](const Range* a, const Range* b) {
    const int64_t gap = b->from - (a->from + a->bytes);
    return !a->storage.is_alias_of(b->storage) || gap < 0 || gap >= kAlignment;
  };
  if (span <= kChunkBytes && std::ranges::adjacent_find(ranges, apart) == ranges.end()) {
    for (Range* range : ranges) range->from -= first.from;
    return ViewOf(first.storage, at::kByte, first.from, {span});
  }
  int64_t total = 0;
  for (const Range* range : ranges) total += range->bytes;
  charge = ScratchCharge::Force(total, first.storage.device());
  at::Tensor packed =
      at::empty({total}, at::TensorOptions(at::kByte).device(first.storage.device()));
  BulkCopy scatter(packed);
  std::vector<at::Tensor> pieces;
  int64_t offset = 0;
  for (Range* range : ranges) {
    if (ranges.size() <= kMaxConcatenatedRanges) {
      pieces.push_back(ViewOf(range->storage, at::kByte, range->from, {range->bytes}));
    } else {
      scatter.AddBytes(range->storage, range->from, offset, range->bytes);
    }
    range->from = std::exchange(offset, offset + range->bytes);
  }
  scatter.Flush();
  return pieces.empty() ? packed : at::cat_out(packed, pieces);
}

void Downloader::StartCopy(Window& window, const std::vector<Range*>& on_device) {
  const at::Tensor source = Pack(on_device, window.packed);
  if (!stream_) stream_ = std::make_unique<CopyStream>(source.device());
  window.buffer = stream_->TakeBuffer();
  for (Range* range : on_device) range->storage = window.buffer->storage();
  window.batch = std::make_unique<CopyStream::Batch>();
  window.batch->Add(source, ViewOf(window.buffer->storage(), at::kByte, 0, source.sizes()));
  stream_->WaitForCompute();
  stream_->Start(*window.batch);
}

absl::Cord Downloader::Next() {
  if (current_.ranges.empty()) {
    current_ = position_ == 0 ? StartWindow() : std::move(ahead_);
    ahead_ = StartWindow();
    if (current_.batch) current_.batch->Wait();
    current_.packed = {};
  }
  const int64_t end = std::min(position_ + kMessageBytes, size_);
  absl::Cord cord;
  std::string packed;
  while (!current_.ranges.empty() && position_ < end) {
    Range& next = current_.ranges.front();
    const int64_t start = std::min(next.at, end);
    packed.append(start - position_, '\0');
    const Range range = next.TakeFront(std::min(next.bytes, end - start));
    if (next.bytes == 0) current_.ranges.pop_front();
    position_ = start + range.bytes;
    const std::string_view bytes(static_cast<const char*>(range.storage.data()) + range.from,
                                 range.bytes);
    const bool staged = current_.buffer && range.storage.is_alias_of(current_.buffer->storage());
    const bool large = range.bytes >= kMinReferencedBytes;
    if (staged && large && !current_.loan) current_.loan = current_.buffer.Lend();
    if (!large || (staged && !current_.loan)) {
      packed += bytes;
      continue;
    }
    cord.Append(std::exchange(packed, {}));
    cord.Append(absl::MakeCordFromExternal(
        bytes, [storage = range.storage, loan = staged ? current_.loan : nullptr] {}));
  }
  if (current_.ranges.empty()) current_ = {};
  cord.Append(std::move(packed));
  return cord;
}

void Downloader::Pause() {
  for (Window* window : {&current_, &ahead_}) {
    if (!window->buffer) continue;
    window->batch->Wait();
    const at::Tensor pageable = at::empty({kChunkBytes}, at::kByte);
    std::memcpy(pageable.mutable_data_ptr(), window->buffer->const_data_ptr(), kChunkBytes);
    for (Range& range : window->ranges) {
      if (range.storage.is_alias_of(window->buffer->storage())) range.storage = pageable.storage();
    }
    window->buffer = {};
    window->loan.reset();
    window->packed = {};
  }
}

}  // namespace tdserve
