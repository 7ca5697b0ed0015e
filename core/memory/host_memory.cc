#include "core/memory/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <memory>
#include <new>

#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

namespace tdserve {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMinLargeBytes = 2 * kHugePage;
constexpr size_t kMaxIdleBytes = size_t{512} << 20;

class Block {
 public:
  explicit Block(size_t bytes)
      : bytes_(bytes),
        mapping_(mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
        data_(mapping_) {
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    size_t room = bytes + kHugePage;
    std::align(kHugePage, bytes, data_, room);
    madvise(data_, bytes - (bytes % kHugePage), MADV_HUGEPAGE);
  }
  ~Block() { munmap(mapping_, bytes_ + kHugePage); }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  size_t bytes() const { return bytes_; }
  void* data() const { return data_; }

 private:
  size_t bytes_;
  void* mapping_;
  void* data_;
};

// What it lets go of moves to a list that is declared before the lock, and so unmapped after it.
class IdleBlocks {
 public:
  static IdleBlocks& Get() {
    static auto* const blocks = new IdleBlocks;
    return *blocks;
  }

  // The newest that is at most an eighth too large. If there is none, it makes way for a new block,
  // so that waiting ones never raise the process's peak.
  std::unique_ptr<Block> Take(size_t bytes) {
    List dropped;
    const absl::MutexLock lock(mu_);
    const auto fits = [&](const Idle& idle) {
      return idle.block->bytes() >= bytes && idle.block->bytes() - bytes <= bytes / 8;
    };
    if (const auto found = std::ranges::find_if(idle_, fits); found != idle_.end()) {
      std::unique_ptr<Block> block = std::move(found->block);
      idle_.erase(found);
      idle_bytes_ -= block->bytes();
      return block;
    }
    DropOldest(dropped, idle_bytes_ - std::min(idle_bytes_, bytes), absl::InfinitePast());
    return nullptr;
  }

  void Give(std::unique_ptr<Block> block) {
    if (block->bytes() > kMaxIdleBytes) return;
    madvise(block->data(), block->bytes() - (block->bytes() % kHugePage), MADV_FREE);
    List dropped;
    const absl::MutexLock lock(mu_);
    idle_bytes_ += block->bytes();
    idle_.push_front({std::move(block), absl::Now()});
    DropOldest(dropped, kMaxIdleBytes, absl::InfinitePast());
  }

  void Trim(absl::Time before) {
    List dropped;
    const absl::MutexLock lock(mu_);
    DropOldest(dropped, kMaxIdleBytes, before);
  }

 private:
  struct Idle {
    std::unique_ptr<Block> block;
    absl::Time since;
  };
  using List = std::list<Idle>;

  void DropOldest(List& dropped, size_t max_bytes, absl::Time before)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    while (!idle_.empty() && (idle_bytes_ > max_bytes || idle_.back().since <= before)) {
      idle_bytes_ -= idle_.back().block->bytes();
      dropped.splice(dropped.end(), idle_, std::prev(idle_.end()));
    }
  }

  absl::Mutex mu_;
  List idle_ ABSL_GUARDED_BY(mu_);  // Newest first.
  size_t idle_bytes_ ABSL_GUARDED_BY(mu_) = 0;
};

c10::DataPtr AllocateLarge(size_t bytes) {
  std::unique_ptr<Block> block = IdleBlocks::Get().Take(bytes);
  if (!block) block = std::make_unique<Block>(bytes);
  void* data = block->data();
  const auto give_back = [](void* owned) {
    IdleBlocks::Get().Give(std::unique_ptr<Block>(static_cast<Block*>(owned)));
  };
  return {data, block.release(), give_back, c10::kCPU};
}

// Not posix_memalign, which libtorch uses. glibc serves that from a larger chunk than it frees
// again, so a freed tensor never fits the next of its size, and overwrites grow the heap several
// times over.
c10::DataPtr AllocateSmall(size_t bytes) {
  if (bytes == 0) return {nullptr, c10::kCPU};
  size_t room = bytes + c10::gAlignment - alignof(std::max_align_t);
  void* const block = std::malloc(room);
  if (block == nullptr) throw std::bad_alloc();
  void* data = block;
  std::align(c10::gAlignment, bytes, data, room);
  return {data, block, std::free, c10::kCPU};
}

}  // namespace

c10::Storage AllocateOnHost(size_t bytes) {
  return {{},
          bytes,
          bytes < kMinLargeBytes ? AllocateSmall(bytes) : AllocateLarge(bytes),
          c10::GetCPUAllocator(),
          /*resizable=*/true};
}

void TrimHostMemory(absl::Duration idle_for) { IdleBlocks::Get().Trim(absl::Now() - idle_for); }

}  // namespace tdserve
