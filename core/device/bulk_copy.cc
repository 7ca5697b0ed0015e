#include "core/device/bulk_copy.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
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
      max_scratch_bytes_(ScratchBytesForCopies(destination_.device())) {}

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
  if (destination_.is_cpu()) {
    std::memcpy(static_cast<char*>(destination_.storage().mutable_data()) + to,
                static_cast<const char*>(source.data()) + from, bytes);
    return;
  }
  const Range range{AddressOf(source) + from, to, bytes};
  if (bytes > kMaxRunBytes) return CopyRange(source, range);

  // One odd range makes the unit smaller for all that are pending.
  const int64_t own_unit = std::gcd(bytes, to);
  if (ScratchBytes(std::ssize(ranges_) + 1, bytes_ + bytes, std::gcd(unit_, own_unit)) >
      max_scratch_bytes_) {
    Flush();
  }
  const bool is_same_source = !sources_.empty() && sources_.back().is_alias_of(source);
  if (is_same_source && ranges_.back().from + ranges_.back().bytes == range.from &&
      ranges_.back().to + ranges_.back().bytes == to) {
    ranges_.back().bytes += bytes;
  } else {
    ranges_.push_back(range);
    sources_.push_back(source);
  }
  addresses_.Cover(range.from, bytes);
  bytes_ += bytes;
  unit_ = std::gcd(unit_, own_unit);
}

void BulkCopy::Flush() {
  if (ranges_.size() > kMaxDirectRanges) {
    Scatter();
  } else {
    for (size_t i = 0; i < ranges_.size(); ++i) CopyRange(sources_[i], ranges_[i]);
  }
  ranges_.clear();
  sources_.clear();
  addresses_ = {};
  bytes_ = 0;
  unit_ = 0;
}

void BulkCopy::CopyRange(const c10::Storage& source, const Range& range) const {
  ViewOf(destination_.storage(), at::kByte, range.to, {range.bytes})
      .copy_(ViewOf(source, at::kByte, range.from - AddressOf(source), {range.bytes}));
}

void BulkCopy::Scatter() const {
  const c10::Storage& target = destination_.storage();
  const int64_t width = std::gcd(unit_, std::gcd(addresses_.alignment, AddressOf(target)));
  const int64_t unit_elements = unit_ / width;
  // For each range: its length in units, and what to add to a unit's position among all to find it
  // among the sources' elements and among the destination's units.
  std::vector<int64_t> rows;
  int64_t units = 0;
  for (const Range& range : ranges_) {
    rows.insert(rows.end(), {range.bytes / unit_,
                             ((range.from - addresses_.begin) / width) - (units * unit_elements),
                             (range.to / unit_) - units});
    units += range.bytes / unit_;
  }
  const ScratchCharge scratch =
      ScratchCharge::Force(ScratchBytes(std::ssize(ranges_), bytes_, unit_), target.device());
  const at::Tensor table = HostTensor(rows).to(target.device()).view({-1, 3});
  const at::Tensor range_of_unit =
      at::repeat_interleave(table.select(1, 0).contiguous(), /*output_size=*/std::optional(units));
  const at::Tensor position = at::arange(units, table.options());
  const auto index = [&](int64_t column, int64_t step) {
    return table.select(1, column).index_select(0, range_of_unit).add_(position, step);
  };
  const at::Tensor picked =
      at::empty({units, unit_elements}, table.options().dtype(DtypeOfWidth(width)));
  GatherAt(addresses_, index(1, unit_elements), picked);
  ViewOf(target, picked.scalar_type(), 0,
         {static_cast<int64_t>(target.nbytes()) / unit_, unit_elements})
      .index_copy_(0, index(2, 1), picked);
}

}  // namespace tdserve
