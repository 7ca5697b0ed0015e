#include "core/device/gather.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include <ATen/ops/index.h>

#include "core/base/check.h"
#include "core/memory/memory.h"

namespace tdserve {
namespace {

// The lower bound keeps a full store readable; the upper one lets each kernel run for far longer
// than its launch.
constexpr int64_t kMinScratchBytes = int64_t{1} << 20;
constexpr int64_t kMaxScratchBytes = int64_t{32} << 20;

char* PointerTo(int64_t address) {
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void CopyOnHost(c10::IntArrayRef addresses, int64_t row_bytes, char* to) {
  constexpr size_t kRowsAhead = 16;
  for (size_t i = 0; i < addresses.size(); ++i, to += row_bytes) {
    const char* later = PointerTo(addresses[std::min(i + kRowsAhead, addresses.size() - 1)]);
    __builtin_prefetch(later);
    __builtin_prefetch(later + row_bytes - 1);
    std::memcpy(to, PointerTo(addresses[i]), row_bytes);
  }
}

}  // namespace

int64_t AddressOf(const c10::Storage& storage) { return reinterpret_cast<int64_t>(storage.data()); }

int64_t AddressOf(const at::Tensor& tensor) {
  return AddressOf(tensor.storage()) + (tensor.storage_offset() * tensor.element_size());
}

int64_t ScratchBytesForCopies(c10::Device device) {
  return std::clamp(ScratchCharge::Room(device), kMinScratchBytes, kMaxScratchBytes);
}

void AddressRange::Cover(int64_t address, int64_t bytes) {
  begin = std::min(begin, address);
  end = std::max(end, address + bytes);
  const int64_t bits = address | bytes | alignment;
  alignment = bits & -bits;
}

// The source is a matrix whose row i is the window that starts at element i, so its rows overlap.
// at::index reads through its strides with 64-bit offsets, and never makes it contiguous.
void GatherAt(const AddressRange& range, const at::Tensor& starts, const at::Tensor& rows) {
  const int64_t width = rows.element_size();
  TD_DCHECK(range.alignment % width == 0) << "a device cannot read a misaligned element";
  const c10::Storage everything({}, range.end - range.begin,
                                c10::DataPtr(PointerTo(range.begin), rows.device()));
  const int64_t windows = ((range.end - range.begin) / width) - rows.size(1) + 1;
  // A tensor's sizes must multiply within an int64, which long rows that lie terabytes apart fail.
  const int64_t max_columns = INT64_MAX / windows / width;
  for (int64_t column = 0; column < rows.size(1); column += max_columns) {
    const int64_t count = std::min(max_columns, rows.size(1) - column);
    at::Tensor part = rows.narrow(1, column, count);
    at::index_out(part, ViewOf(everything, rows.scalar_type(), column, {windows, count}, {1, 1}),
                  {starts});
  }
}

void RowGather::Add(const at::Tensor& destination, c10::IntArrayRef addresses) {
  if (destination.numel() == 0) return;
  const int64_t row_bytes = static_cast<int64_t>(destination.nbytes()) / std::ssize(addresses);
  if (destination.is_cpu())
    return CopyOnHost(addresses, row_bytes, static_cast<char*>(destination.mutable_data_ptr()));

  if (!pending_.empty() && pending_.back().rows.device() != destination.device()) Flush();
  const int64_t max_starts = ScratchBytesForCopies(destination.device()) / 8;
  for (int64_t done = 0; done < std::ssize(addresses);) {
    if (std::ssize(starts_) >= max_starts) Flush();
    const int64_t count = std::min(std::ssize(addresses) - done, max_starts - std::ssize(starts_));
    const c10::IntArrayRef part = addresses.slice(done, count);
    AddressRange range;
    for (const int64_t address : part) range.Cover(address, row_bytes);
    const int64_t width = std::gcd(range.alignment, AddressOf(destination));
    for (const int64_t address : part) starts_.push_back((address - range.begin) / width);
    const int64_t offset = AddressOf(destination) - AddressOf(destination.storage());
    pending_.push_back(
        {range, ViewOf(destination.storage(), DtypeOfWidth(width),
                       (offset + (done * row_bytes)) / width, {count, row_bytes / width})});
    done += count;
  }
}

void RowGather::Flush() {
  if (pending_.empty()) return;
  const c10::Device device = pending_.front().rows.device();
  const ScratchCharge scratch = ScratchCharge::Force(8 * std::ssize(starts_), device);
  const at::Tensor starts = HostTensor(starts_).to(device);
  int64_t first = 0;
  for (const auto& [range, rows] : pending_) {
    GatherAt(range, starts.narrow(0, first, rows.size(0)), rows);
    first += rows.size(0);
  }
  pending_.clear();
  starts_.clear();
}

}  // namespace tdserve
