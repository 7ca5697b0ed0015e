#pragma once

#include <cstdint>
#include <memory>

#include <ATen/core/Tensor.h>
#include <absl/container/btree_map.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

namespace tdserve {

// The memory of one large tensor, lent out as smaller storages.
//
// A device cannot free part of an allocation. So when the first rows of a large upload are dropped,
// the way to get their memory back without a second copy of the rest is to put new rows there. Each
// part is a storage of its own, whose bytes return to the slab when the last tensor over it goes.
// The whole counts against its budget until the last part goes. Thread-safe.
class Slab : public std::enable_shared_from_this<Slab> {
 public:
  // `whole` is plain and not empty.
  explicit Slab(const at::Tensor& whole);

  // The slab that lent `storage`, or null.
  static Slab* Behind(const c10::Storage& storage);

  int64_t bytes() const { return bytes_; }
  const c10::Storage& storage() const { return storage_; }

  // The next `bytes` of the original tensor, with their values. Call it until all have been lent.
  c10::Storage LendNext(int64_t bytes) ABSL_LOCKS_EXCLUDED(mu_);

  // Room that was given back, or a null storage if none is that long. Nothing is lent twice while
  // anything else, such as an older version of a name, still holds the original storage.
  c10::Storage LendAgain(int64_t bytes) ABSL_LOCKS_EXCLUDED(mu_);
  bool CanLendAgain(int64_t bytes) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Loan;
  using FreeRanges = absl::btree_map<int64_t, int64_t>;  // The length of each, by its offset.

  static void EndLoan(void* loan);
  c10::Storage Lend(int64_t offset, int64_t bytes);
  FreeRanges::iterator FindRoom(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void TakeBack(int64_t offset, int64_t bytes) ABSL_LOCKS_EXCLUDED(mu_);

  const c10::Storage storage_;
  const int64_t bytes_;
  absl::Mutex mu_;
  int64_t next_offset_ ABSL_GUARDED_BY(mu_);
  FreeRanges free_ ABSL_GUARDED_BY(mu_);  // No two touch.
};

// As Allocate, but in `slab` if that is not null and has room. It must hold that dtype on that
// device, so that its parts are aligned for it.
absl::StatusOr<at::Tensor> AllocateIn(Slab* slab, c10::IntArrayRef shape, c10::ScalarType dtype,
                                      c10::Device device);

}  // namespace tdserve
