#include "core/memory/slab.h"

#include <algorithm>
#include <utility>

#include "core/base/check.h"
#include "core/base/errors.h"
#include "core/base/shape.h"
#include "core/memory/memory.h"

namespace tdserve {

struct Slab::Loan {
  std::shared_ptr<Slab> slab;
  int64_t offset;  // From the start of the storage.
  int64_t bytes;
};

Slab::Slab(const at::Tensor& whole)
    : storage_(whole.storage()),
      bytes_(static_cast<int64_t>(whole.nbytes())),
      next_offset_(whole.storage_offset() * whole.element_size()) {
  TD_DCHECK(IsPlain(whole) && bytes_ > 0) << "a slab is one stretch of bytes";
}

void Slab::EndLoan(void* loan) {
  const std::unique_ptr<Loan> ended(static_cast<Loan*>(loan));
  ended->slab->TakeBack(ended->offset, ended->bytes);
}

Slab* Slab::Behind(const c10::Storage& storage) {
  const Loan* loan = storage.data_ptr().cast_context<Loan>(&EndLoan);
  return loan == nullptr ? nullptr : loan->slab.get();
}

c10::Storage Slab::Lend(int64_t offset, int64_t bytes) {
  return {{},
          static_cast<size_t>(bytes),
          c10::DataPtr(static_cast<char*>(storage_.mutable_data()) + offset,
                       new Loan{shared_from_this(), offset, bytes}, &EndLoan, storage_.device())};
}

c10::Storage Slab::LendNext(int64_t bytes) {
  absl::ReleasableMutexLock lock(mu_);
  const int64_t offset = std::exchange(next_offset_, next_offset_ + bytes);
  lock.Release();
  return Lend(offset, bytes);
}

// The first that fits. Rows come and go in order, so the slab is then used as a ring.
Slab::FreeRanges::iterator Slab::FindRoom(int64_t bytes) {
  if (bytes == 0 || storage_.use_count() > 1) return free_.end();
  // Dropping a reference puts later writes after the reads of whoever held the original last.
  {
    [[maybe_unused]] const c10::Storage reference = storage_;
  }
  return std::ranges::find_if(free_, [&](const auto& range) { return range.second >= bytes; });
}

bool Slab::CanLendAgain(int64_t bytes) {
  const absl::MutexLock lock(mu_);
  return FindRoom(bytes) != free_.end();
}

c10::Storage Slab::LendAgain(int64_t bytes) {
  absl::ReleasableMutexLock lock(mu_);
  const auto room = FindRoom(bytes);
  if (room == free_.end()) return {};
  const auto [offset, length] = *room;
  free_.erase(room);
  if (length > bytes) free_.emplace(offset + bytes, length - bytes);
  lock.Release();
  return Lend(offset, bytes);
}

void Slab::TakeBack(int64_t offset, int64_t bytes) {
  if (bytes == 0) return;
  const absl::MutexLock lock(mu_);
  if (const auto after = free_.find(offset + bytes); after != free_.end()) {
    bytes += after->second;
    free_.erase(after);
  }
  const auto after = free_.lower_bound(offset);
  if (after != free_.begin() && std::prev(after)->first + std::prev(after)->second == offset) {
    std::prev(after)->second += bytes;
  } else {
    free_.emplace(offset, bytes);
  }
}

absl::StatusOr<at::Tensor> AllocateIn(Slab* slab, c10::IntArrayRef shape, c10::ScalarType dtype,
                                      c10::Device device) {
  if (slab == nullptr) return Allocate(shape, dtype, device);
  TD_ASSIGN_OR_RETURN(const int64_t elements, CountElements(shape));
  const c10::Storage room =
      slab->LendAgain(elements * static_cast<int64_t>(c10::elementSize(dtype)));
  if (!room) return Allocate(shape, dtype, device);
  return ViewOf(room, dtype, 0, shape);
}

}  // namespace tdserve
