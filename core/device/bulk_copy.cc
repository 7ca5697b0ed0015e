#include "core/device/bulk_copy.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include <ATen/ops/arange.h>
#include <ATen/ops/repeat_interleave.h>
#include <c10/util/strides.h>

#include "core/base/shape.h"
#include "core/memory/memory.h"

namespace tdserve {
namespace {

// A piece with more contiguous runs, or a run with more bytes, is worth a kernel of its own.
constexpr int64_t kMaxRunsPerPiece = 4096;
constexpr int64_t kMaxRunBytes = int64_t{1} << 20;
// A scatter costs about as many kernels as copying this many ranges one by one.
constexpr size_t kMaxDirectRanges = 4;
// Pending copies are flushed before their scratch memory passes a bound between these. The lower
// one keeps a full store readable; the upper one lets each kernel run for far longer than its
// launch.
constexpr int64_t kMinScratchBytes = int64_t{1} << 20;
constexpr int64_t kMaxScratchBytes = int64_t{32} << 20;

// All of `storage` as rows of `unit` bytes, in elements of `width` bytes.
at::Tensor AsUnits(const c10::Storage& storage, int64_t unit, int64_t width) {
  return ViewOf(storage, DtypeOfWidth(width), 0,
                {static_cast<int64_t>(storage.nbytes()) / unit, unit / width});
}

int64_t AlignmentOf(const c10::Storage& storage) {
  return static_cast<int64_t>(std::gcd(reinterpret_cast<uintptr_t>(storage.data()), uintptr_t{8}));
}

}  // namespace

Region Region::Of(const at::Tensor& tensor) {
  return {tensor.storage_offset(), at::DimVector(tensor.sizes()), at::DimVector(tensor.strides())};
}

Region Region::Contiguous(c10::IntArrayRef sizes, int64_t offset) {
  return {offset, at::DimVector(sizes), c10::contiguous_strides(sizes)};
}

Region Region::Select(int64_t dim, int64_t index) const {
  return {offset + (index * strides[dim]), Erased(sizes, dim), Erased(strides, dim)};
}

Region Region::Narrow(int64_t dim, int64_t start, int64_t length) const {
  Region narrowed = *this;
  narrowed.offset += start * strides[dim];
  narrowed.sizes[dim] = length;
  return narrowed;
}

Region Region::MoveDim(int64_t from, int64_t to) const {
  if (from == to) return *this;
  return {offset, Inserted(Erased(sizes, from), to, sizes[from]),
          Inserted(Erased(strides, from), to, strides[from])};
}

int64_t Region::OffsetOf(int64_t position, int64_t dims) const {
  int64_t at = offset;
  for (int64_t dim = dims - 1; dim >= 0; --dim) {
    at += position % sizes[dim] * strides[dim];
    position /= sizes[dim];
  }
  return at;
}

BulkCopy::BulkCopy(at::Tensor destination)
    : destination_(std::move(destination)),
      max_scratch_bytes_(std::clamp(ScratchCharge::Room(destination_.device()), kMinScratchBytes,
                                    kMaxScratchBytes)) {}

// Scatter holds the picked bytes and three int64 for each unit. A range has three in the table, and
// repeat_interleave takes two more.
int64_t BulkCopy::ScratchBytes(int64_t ranges, int64_t bytes, int64_t unit) {
  return bytes == 0 ? 0 : bytes + (8 * ((3 * (bytes / unit)) + (5 * ranges)));
}

void BulkCopy::Add(const at::Tensor& source, const Region& from, const Region& to) {
  const int64_t elements = c10::multiply_integers(from.sizes);
  if (elements == 0) return;

  // The inner dimensions that are contiguous on both sides form one run.
  int64_t run = 1;
  int64_t outer_dims = std::ssize(from.sizes);
  for (; outer_dims > 0; --outer_dims) {
    const int64_t dim = outer_dims - 1;
    if (from.sizes[dim] != 1 && (from.strides[dim] != run || to.strides[dim] != run)) break;
    run *= from.sizes[dim];
  }
  const int64_t runs = elements / run;
  const auto width = static_cast<int64_t>(source.itemsize());

  if (runs > kMaxRunsPerPiece || source.is_conj() || source.is_neg() ||
      source.device() != destination_.device()) {
    ViewOf(destination_.storage(), DtypeOfWidth(width), to.offset, to.sizes, to.strides)
        .copy_(AsBits(source.as_strided(from.sizes, from.strides, from.offset)));
    return;
  }
  for (int64_t position = 0; position < runs; ++position) {
    AddBytes(source.storage(), from.OffsetOf(position, outer_dims) * width,
             to.OffsetOf(position, outer_dims) * width, run * width);
  }
}

void BulkCopy::AddBytes(const c10::Storage& source, int64_t from, int64_t to, int64_t bytes) {
  if (bytes == 0) return;
  if (destination_.is_cpu() || bytes > kMaxRunBytes) return CopyRange(source, {from, to, bytes});

  // One odd range makes the unit smaller for all that are pending from its source.
  Source* pending = &sources_[source.unsafeGetStorageImpl()];
  const int64_t own_unit = std::gcd(bytes, std::gcd(from, to));
  const auto pending_scratch = [&] {
    return ScratchBytes(std::ssize(pending->ranges), pending->bytes, pending->unit);
  };
  const int64_t most_with_it = ScratchBytes(std::ssize(pending->ranges) + 1, pending->bytes + bytes,
                                            std::gcd(pending->unit, own_unit));
  if (scratch_bytes_ - pending_scratch() + most_with_it > max_scratch_bytes_) {
    Flush();
    pending = &sources_[source.unsafeGetStorageImpl()];
  }
  scratch_bytes_ -= pending_scratch();
  Range* last = pending->ranges.empty() ? nullptr : &pending->ranges.back();
  if (last == nullptr) pending->storage = source;
  if (last != nullptr && last->from + last->bytes == from && last->to + last->bytes == to) {
    last->bytes += bytes;
  } else {
    pending->ranges.push_back({from, to, bytes});
  }
  pending->bytes += bytes;
  pending->unit = std::gcd(pending->unit, own_unit);
  scratch_bytes_ += pending_scratch();
}

void BulkCopy::Flush() {
  // One table for all sources, so one transfer. For each range, in units: its length, and what to
  // add to a position in the joined ranges to find it in the source and in the destination.
  std::vector<int64_t> table;
  std::vector<const Source*> scattered;
  for (const auto& [id, source] : sources_) {
    if (source.ranges.size() <= kMaxDirectRanges) {
      for (const Range& range : source.ranges) CopyRange(source.storage, range);
      continue;
    }
    scattered.push_back(&source);
    int64_t position = 0;
    for (const Range& range : source.ranges) {
      table.insert(table.end(), {range.bytes / source.unit, (range.from / source.unit) - position,
                                 (range.to / source.unit) - position});
      position += range.bytes / source.unit;
    }
  }
  if (!scattered.empty()) {
    const ScratchCharge scratch = ScratchCharge::Force(scratch_bytes_, destination_.device());
    const at::Tensor on_device = HostTensor(table).to(destination_.device()).view({-1, 3});
    int64_t first = 0;
    for (const Source* source : scattered) {
      Scatter(*source, on_device.narrow(0, first, std::ssize(source->ranges)));
      first += std::ssize(source->ranges);
    }
  }
  sources_.clear();
  scratch_bytes_ = 0;
}

void BulkCopy::CopyRange(const c10::Storage& source, const Range& range) const {
  if (destination_.is_cpu()) {
    std::memcpy(static_cast<char*>(destination_.storage().mutable_data()) + range.to,
                static_cast<const char*>(source.data()) + range.from, range.bytes);
    return;
  }
  ViewOf(destination_.storage(), at::kByte, range.to, {range.bytes})
      .copy_(ViewOf(source, at::kByte, range.from, {range.bytes}));
}

void BulkCopy::Scatter(const Source& source, const at::Tensor& table) const {
  const int64_t units = source.bytes / source.unit;
  const int64_t width = std::gcd(
      source.unit, std::gcd(AlignmentOf(source.storage), AlignmentOf(destination_.storage())));
  const at::Tensor range_of_unit =
      at::repeat_interleave(table.select(1, 0).contiguous(), /*output_size=*/std::optional(units));
  const at::Tensor position = at::arange(units, table.options());
  const auto index = [&](int64_t column) {
    return table.select(1, column).index_select(0, range_of_unit).add_(position);
  };
  const at::Tensor picked = AsUnits(source.storage, source.unit, width).index_select(0, index(1));
  AsUnits(destination_.storage(), source.unit, width).index_copy_(0, index(2), picked);
}

}  // namespace tdserve
