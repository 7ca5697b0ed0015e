#pragma once

#include <cstddef>
#include <string_view>

#include <absl/base/optimization.h>
#include <absl/base/prefetch.h>

// For a loop over short, scattered pieces of memory, which the processor does not foresee.

namespace tdserve {

// How many pieces ahead to ask.
inline constexpr size_t kPrefetchDistance = 8;

// Starts loading the first KiB into the cache. The processor follows a longer piece by itself.
inline void Prefetch(std::string_view piece) {
  piece = piece.substr(0, 1024);
  for (size_t at = 0; at < piece.size(); at += ABSL_CACHELINE_SIZE)
    absl::PrefetchToLocalCache(&piece[at]);
  if (!piece.empty()) absl::PrefetchToLocalCache(&piece.back());
}

}  // namespace tdserve
