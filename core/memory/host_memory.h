#pragma once

#include <cstddef>

#include <absl/time/time.h>
#include <c10/core/Storage.h>

// Host memory for tensors. Faulting in fresh pages costs more than filling them, so large blocks
// are huge pages, and up to 512 MiB of freed ones wait to be used again. The system may take those
// back whenever it needs them. Thread-safe.

namespace tdserve {

// Uninitialised, and aligned as libtorch's own. Throws std::bad_alloc.
c10::Storage AllocateOnHost(size_t bytes);

// Gives back the freed blocks that have waited for this long.
void TrimHostMemory(absl::Duration idle_for);

}  // namespace tdserve
