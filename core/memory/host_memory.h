#pragma once

#include <cstddef>

#include <absl/time/time.h>
#include <c10/core/Storage.h>

// Large blocks of host memory. Faulting in fresh pages costs more than filling them, so these are
// huge pages, and up to 512 MiB of freed ones wait to be used again. The system may take those back
// whenever it needs them. Thread-safe.

namespace tdserve {

inline constexpr size_t kMinLargeBytes = size_t{4} << 20;

// Uninitialised. Throws std::bad_alloc.
c10::Storage AllocateLarge(size_t bytes);

// Gives back the freed blocks that have waited for this long.
void TrimHostMemory(absl::Duration idle_for);

}  // namespace tdserve
