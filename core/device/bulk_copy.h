#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

#include "core/device/gather.h"

namespace tdserve {

// A strided block of a storage, in elements: a tensor view without the cost of making one.
struct Region {
  static Region Of(const at::Tensor& tensor);
  static Region Contiguous(c10::IntArrayRef sizes, int64_t offset = 0);

  Region Select(int64_t dim, int64_t index) const;
  Region Narrow(int64_t dim, int64_t start, int64_t length) const;
  Region MoveDim(int64_t from, int64_t to) const;

  // Where the `position`th element, in row-major order, of the first `dims` dimensions lies.
  int64_t OffsetOf(int64_t position, int64_t dims) const;

  int64_t offset = 0;
  at::DimVector sizes;
  at::DimVector strides;
};

// Copies many pieces into one tensor. On an accelerator, the number of kernels and transfers
// follows the bytes, not the number of pieces or of their storages. Stacking, padding, jagged
// gathers and packing are all written with it.
//
// Its scratch memory is counted, and is at most 32 MiB; less if the budget has no room for that.
// The destinations must not overlap. Methods throw what libtorch throws.
class BulkCopy {
 public:
  explicit BulkCopy(at::Tensor destination);

  // Copies `from`, in the storage of `source`, to `to`, of the same sizes, in the storage of the
  // destination. Both count elements of `source`'s dtype.
  void Add(const at::Tensor& source, const Region& from, const Region& to);
  void Add(const at::Tensor& source, const Region& to) { Add(source, Region::Of(source), to); }

  // `source` must be on the destination's device. Offsets are from the start of each storage.
  void AddBytes(const c10::Storage& source, int64_t from, int64_t to, int64_t bytes);

  // Issues the copies that are still pending, on the current stream.
  void Flush();

 private:
  struct Range {
    int64_t from;  // An address.
    int64_t to;    // From the start of the destination's storage.
    int64_t bytes;
  };

  // What scattering that many ranges takes.
  static int64_t ScratchBytes(int64_t ranges, int64_t bytes, int64_t unit);

  void CopyRange(const c10::Storage& source, const Range& range) const;
  void Scatter() const;

  at::Tensor destination_;
  int64_t max_scratch_bytes_;

  // What is pending.
  std::vector<Range> ranges_;
  std::vector<c10::Storage> sources_;  // Of each range.
  AddressRange addresses_;
  int64_t bytes_ = 0;
  int64_t unit_ = 0;  // Divides every length, and every offset in the destination.
};

}  // namespace tdserve
