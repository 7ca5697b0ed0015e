#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <unordered_map>

namespace tdserve::sim {

// The books of a caching allocator like libtorch's for CUDA. It holds no memory: it decides whether
// an allocation fits, and how much of the device is reserved.
//
// A freed block is kept, and a later allocation is cut from the smallest free range that holds it.
// Only a segment that is wholly free can be given back, which happens before a refusal. With
// expandable segments, every free byte can be used again or given back. That is kinder than a GPU,
// which does so in pages of 20 MiB. Allocations of up to 1 MiB have a pool of their own there, and
// are not cached here.
class CachingAllocator {
 public:
  // False if it does not fit in `capacity`. `id` names the allocation for Free.
  bool Allocate(const void* id, int64_t size, int64_t capacity, bool expandable);
  void Free(const void* id);
  void EmptyCache();

  int64_t allocated_bytes() const { return allocated_bytes_; }
  int64_t reserved_bytes() const { return reserved_bytes_; }
  int64_t ever_allocated_bytes() const { return ever_allocated_bytes_; }

 private:
  struct Segment {
    int64_t size;
    std::map<int64_t, int64_t> used;  // The size of each allocation, by its offset.
  };
  struct Place {
    int64_t size = 0;
    Segment* segment = nullptr;  // Null for a small or an expandable one.
    int64_t offset = 0;
    bool expandable = false;
  };

  // Its segment is null if no free range is large enough.
  Place BestFit(int64_t size);
  bool Reserve(int64_t size, int64_t capacity);

  std::list<Segment> segments_;
  std::unordered_map<const void*, Place> places_;
  int64_t free_expandable_bytes_ = 0;
  int64_t allocated_bytes_ = 0;
  int64_t reserved_bytes_ = 0;
  int64_t ever_allocated_bytes_ = 0;
};

}  // namespace tdserve::sim
