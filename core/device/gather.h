#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

// Gathering by address. A libtorch kernel reads one tensor, so rows that lie in many storages would
// take a kernel for each storage. But a device has one address space, and one tensor can be laid
// over all of them, of which the kernel reads only what its indices name.

namespace tdserve {

// Where a tensor's first element, or a storage's first byte, lies on its device.
int64_t AddressOf(const at::Tensor& tensor);
int64_t AddressOf(const c10::Storage& storage);

// A stretch of a device's address space, most of which may belong to others or to nobody.
struct AddressRange {
  // Makes it reach over `bytes` bytes at `address`.
  void Cover(int64_t address, int64_t bytes);

  int64_t begin = INT64_MAX;
  int64_t end = 0;
  int64_t alignment = 8;  // Divides every address and length that it has covered.
};

// Fills each row of the contiguous matrix `rows` with the elements that start `starts[row]`
// elements into `range`, on the same device. Those must be in storages that the caller holds, and
// the elements' width must divide the range's alignment. Throws what libtorch throws.
void GatherAt(const AddressRange& range, const at::Tensor& starts, const at::Tensor& rows);

// Fills tensors with rows that may each lie in another storage. On an accelerator that takes a
// kernel for each tensor, and one transfer of addresses for all.
//
// Its scratch memory is counted, and is at most 32 MiB. Methods throw what libtorch throws.
class RowGather {
 public:
  // Row i of the plain `destination` gets the bytes at `addresses[i]`, on its own device. The
  // caller holds their storages until it has called Flush.
  void Add(const at::Tensor& destination, c10::IntArrayRef addresses);

  // Issues the copies that are still pending, on the current stream.
  void Flush();

 private:
  struct Pending {
    AddressRange range;
    at::Tensor rows;
  };

  std::vector<Pending> pending_;
  std::vector<int64_t> starts_;  // For each row of each of those.
};

// How much scratch memory a copy on `device` should use before it flushes.
int64_t ScratchBytesForCopies(c10::Device device);

}  // namespace tdserve
