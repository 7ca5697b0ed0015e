#include "tests/sim/caching_allocator.h"

#include <utility>

namespace tdserve::sim {
namespace {

constexpr int64_t kMaxSmallBytes = int64_t{1} << 20;

}  // namespace

bool CachingAllocator::Allocate(const void* id, int64_t size, int64_t capacity, bool expandable) {
  if (size > capacity - allocated_bytes_) return false;
  Place place{.size = size, .expandable = expandable && size > kMaxSmallBytes};
  if (place.expandable && size <= free_expandable_bytes_) {
    free_expandable_bytes_ -= size;
  } else if (place.expandable) {
    reserved_bytes_ -= std::exchange(free_expandable_bytes_, 0);
    if (!Reserve(size, capacity)) return false;
  } else if (size <= kMaxSmallBytes) {
    if (!Reserve(size, capacity)) return false;
  } else {
    place = BestFit(size);
    if (place.segment == nullptr) {
      if (!Reserve(size, capacity)) return false;
      place.segment = &segments_.emplace_back(Segment{.size = size});
    }
    place.segment->used.emplace(place.offset, size);
  }
  places_.emplace(id, place);
  allocated_bytes_ += size;
  ever_allocated_bytes_ += size;
  return true;
}

void CachingAllocator::Free(const void* id) {
  const Place place = places_.extract(id).mapped();
  allocated_bytes_ -= place.size;
  if (place.segment != nullptr) {
    place.segment->used.erase(place.offset);
  } else if (place.expandable) {
    free_expandable_bytes_ += place.size;
  } else {
    reserved_bytes_ -= place.size;
  }
}

void CachingAllocator::EmptyCache() {
  reserved_bytes_ -= std::exchange(free_expandable_bytes_, 0);
  for (const Segment& segment : segments_) {
    if (segment.used.empty()) reserved_bytes_ -= segment.size;
  }
  segments_.remove_if([](const Segment& segment) { return segment.used.empty(); });
}

CachingAllocator::Place CachingAllocator::BestFit(int64_t size) {
  Place best{.size = size};
  int64_t best_length = INT64_MAX;
  for (Segment& segment : segments_) {
    const auto consider = [&](int64_t begin, int64_t end) {
      if (end - begin < size || end - begin >= best_length) return;
      best = {.size = size, .segment = &segment, .offset = begin};
      best_length = end - begin;
    };
    int64_t begin = 0;
    for (const auto& [offset, length] : segment.used) {
      consider(begin, offset);
      begin = offset + length;
    }
    consider(begin, segment.size);
  }
  return best;
}

bool CachingAllocator::Reserve(int64_t size, int64_t capacity) {
  if (size > capacity - reserved_bytes_) EmptyCache();
  if (size > capacity - reserved_bytes_) return false;
  reserved_bytes_ += size;
  return true;
}

}  // namespace tdserve::sim
