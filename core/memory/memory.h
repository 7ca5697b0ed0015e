#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <ATen/core/Tensor.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

namespace tdserve {

// Counts the bytes of every storage that Allocate makes under one of its Scopes, for as long as
// anything holds that storage. Host and accelerator memory are counted apart, and so is metadata:
// see MetadataCharge. Thread-safe.
class MemoryBudget {
 public:
  // Writes may fill seven eighths of a budget and reads all of it, so a full store can be read.
  // Of the budget for metadata they may fill half, because a download copies what it sends.
  // Restoring is counted but never refused, since names that shared storage may come back apart.
  enum class Use : uint8_t { kWrite, kRead, kRestore };

  // Charges this thread's allocations to a budget while it lives.
  class Scope {
   public:
    Scope(const MemoryBudget& budget, Use use);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    friend absl::StatusOr<at::Tensor> Allocate(c10::IntArrayRef, c10::ScalarType, c10::Device);
    friend absl::Status CheckMetadataRoom(double);
    friend absl::Status AsWrite(absl::FunctionRef<absl::Status()>);
    friend int64_t RoomForWrites(c10::Device);
    friend bool WouldAllowWrite(int64_t, c10::Device);
    friend class MetadataCharge;
    friend class ScratchCharge;

    const MemoryBudget& budget_;
    Use use_;
    const Scope* outer_;
  };

  // `max_accelerator_bytes` is 0 where there is none.
  MemoryBudget(int64_t max_host_bytes, int64_t max_accelerator_bytes,
               int64_t max_metadata_bytes = INT64_MAX);

  int64_t max_bytes(c10::Device device) const;
  int64_t used_bytes(c10::Device device) const;
  int64_t max_metadata_bytes() const { return metadata_->max_bytes; }
  int64_t used_metadata_bytes() const { return metadata_->used_bytes; }

  // kOutOfMemory if reads have gone past what writes may use.
  absl::Status CheckWithinWriteShare(c10::Device device) const;

 private:
  friend absl::StatusOr<at::Tensor> Allocate(c10::IntArrayRef, c10::ScalarType, c10::Device);
  friend absl::Status CheckMetadataRoom(double);
  friend class MetadataCharge;
  friend class ScratchCharge;
  class Charge;
  struct Pool {
    absl::Status Refusal(int64_t bytes, std::string_view what, Use use, int64_t share) const;

    std::string_view flag;
    int64_t max_bytes = 0;
    std::atomic<int64_t> used_bytes = 0;
  };

  const std::shared_ptr<Pool>& PoolOf(c10::Device device) const;

  // Shared with the storages, which may outlive the budget.
  std::shared_ptr<Pool> host_ = std::make_shared<Pool>();
  std::shared_ptr<Pool> accelerator_ = std::make_shared<Pool>();
  std::shared_ptr<Pool> metadata_ = std::make_shared<Pool>();
};

// An estimate of the host memory that its owner takes for keys, shapes or non-tensor data. It
// counts against the budget of the Scope in which it first grows. Like an allocator, growing or
// copying it throws if there is no room; CatchErrors makes that kOutOfMemory.
class MetadataCharge {
 public:
  MetadataCharge() = default;
  MetadataCharge(const MetadataCharge& other) { Add(other.bytes_); }
  MetadataCharge(MetadataCharge&& other) noexcept
      : pool_(std::move(other.pool_)), bytes_(std::exchange(other.bytes_, 0)) {}
  MetadataCharge& operator=(MetadataCharge other) noexcept;
  ~MetadataCharge();

  int64_t bytes() const { return bytes_; }
  void Add(int64_t bytes);

 private:
  std::shared_ptr<MemoryBudget::Pool> pool_;
  int64_t bytes_ = 0;
};

// Stands, while it or a copy lives, for memory that Allocate does not see: what libtorch's kernels
// and their intermediate results take. It counts against the current Scope's budget. It does not
// outlast a call, so that even a write's may use the share that is kept for reads.
class ScratchCharge {
 public:
  ScratchCharge() = default;

  // kOutOfMemory if there is no room.
  static absl::StatusOr<ScratchCharge> Take(int64_t bytes, c10::Device device);

  // Counted but never refused. For the few MiB without which a full store could not be read.
  static ScratchCharge Force(int64_t bytes, c10::Device device);

  // The most that Take would grant now.
  static int64_t Room(c10::Device device);

 private:
  static absl::StatusOr<ScratchCharge> TakeAs(MemoryBudget::Use use, int64_t bytes,
                                              c10::Device device);

  std::shared_ptr<const MemoryBudget::Charge> charge_;
};

// An uninitialised contiguous tensor. kOutOfMemory, before anything is allocated, if the current
// Scope's budget has no room for it; kInvalidValue if the device is absent.
absl::StatusOr<at::Tensor> Allocate(c10::IntArrayRef shape, c10::ScalarType dtype,
                                    c10::Device device);

// Runs `step` within the writes' share of the current Scope's budget, for a copy that will last.
absl::Status AsWrite(absl::FunctionRef<absl::Status()> step);

// How many more bytes on `device` the writes' share of the current Scope's budget has room for.
int64_t RoomForWrites(c10::Device device);

// Whether this many would be allowed: if they fit that room, and always while restoring.
bool WouldAllowWrite(int64_t bytes, c10::Device device);

// kOutOfMemory unless the current Scope's budget has room for this much more metadata. It lets a
// call be refused before it builds something large.
absl::Status CheckMetadataRoom(double bytes);

// A tensor over `storage`, made without the dispatcher. `offset` counts elements; empty `strides`
// mean contiguous. The caller checks the bounds.
at::Tensor ViewOf(const c10::Storage& storage, c10::ScalarType dtype, int64_t offset,
                  c10::IntArrayRef shape, c10::IntArrayRef strides = {});

// The integer dtype with `bytes` bytes, or complex128 for 16. Data is moved as these, because an
// accelerator's kernels may lack the unsigned and float8 dtypes.
c10::ScalarType DtypeOfWidth(size_t bytes);

// `tensor`'s values as DtypeOfWidth, without gradient; a view unless it is lazily conjugated.
at::Tensor AsBits(const at::Tensor& tensor);

// Whether the tensor's values are the consecutive bytes at its data pointer.
inline bool IsPlain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// A plain copy of `tensor` on `device`.
absl::StatusOr<at::Tensor> CopyTo(const at::Tensor& tensor, c10::Device device);

// `values` as a one-dimensional tensor on the host.
at::Tensor HostTensor(c10::IntArrayRef values);

// The elements of a contiguous int64 tensor on the host.
inline c10::IntArrayRef HostValues(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<int64_t>(), static_cast<size_t>(tensor.numel())};
}

}  // namespace tdserve
