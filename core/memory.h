#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include <ATen/core/Tensor.h>
#include <absl/status/statusor.h>

namespace tdserve {

// Counts the bytes of every storage that Allocate makes under one of its Scopes, for as long as
// anything holds that storage. Host and accelerator memory are counted apart. Thread-safe.
class MemoryBudget {
 public:
  // Writes may fill seven eighths of a budget and reads all of it, so a full store can be read.
  enum class Use : uint8_t { kWrite, kRead };

  // Charges this thread's allocations to a budget while it lives.
  class Scope {
   public:
    Scope(const MemoryBudget& budget, Use use);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    friend absl::StatusOr<at::Tensor> Allocate(c10::IntArrayRef, c10::ScalarType, c10::Device);
    friend absl::Status CheckNonTensorBytes(double);

    const MemoryBudget& budget_;
    Use use_;
    const Scope* outer_;
  };

  MemoryBudget(int64_t max_host_bytes, int64_t max_accelerator_bytes);

  int64_t max_bytes(c10::Device device) const;
  int64_t used_bytes(c10::Device device) const;

  // kOutOfMemory if reads have gone past what writes may use.
  absl::Status CheckWithinWriteShare(c10::Device device) const;

 private:
  friend absl::StatusOr<at::Tensor> Allocate(c10::IntArrayRef, c10::ScalarType, c10::Device);
  class Charge;
  struct Pool {
    int64_t max_bytes = 0;
    std::atomic<int64_t> used_bytes = 0;
  };

  const std::shared_ptr<Pool>& PoolOf(c10::Device device) const;

  // Shared with the storages, which may outlive the budget.
  std::shared_ptr<Pool> host_ = std::make_shared<Pool>();
  std::shared_ptr<Pool> accelerator_ = std::make_shared<Pool>();
};

// An uninitialised contiguous tensor. kOutOfMemory, before anything is allocated, if the current
// Scope's budget has no room for it.
absl::StatusOr<at::Tensor> Allocate(c10::IntArrayRef shape, c10::ScalarType dtype,
                                    c10::Device device);

// For non-tensor data, which is not counted: kOutOfMemory if this much alone would exceed the
// current Scope's budget for the host. Repeating a long string must not exhaust the machine.
absl::Status CheckNonTensorBytes(double bytes);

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
