#pragma once

#include <cstdint>

#include "tdserve/device.h"

namespace tdserve {

// The first accelerator, or why there is none.
absl::StatusOr<c10::Device> FindAccelerator();

// Whether the machine has an accelerator, even one that FindAccelerator cannot use.
bool MachineHasAccelerator();

// Whether the device still runs kernels. After an error such as an illegal access, a GPU never will
// again in this process. Being full is no failure. It does not return while the device hangs.
absl::Status CheckDeviceWorks(c10::Device device);

// The memory of an accelerator or, for the CPU, of the machine or the container if that has less.
int64_t MemoryOf(c10::Device device);

// What libtorch's caching allocator says of an accelerator, for the whole process.
struct AllocatorUsage {
  int64_t allocated_bytes = 0;       // In live tensors.
  int64_t reserved_bytes = 0;        // Those, and freed ones that it keeps.
  int64_t ever_allocated_bytes = 0;  // The sum of all allocations so far.
};

// All zeros for the CPU.
AllocatorUsage UsageOf(c10::Device device);

// Gives the driver the freed memory that an accelerator's allocator keeps. This is for the sake of
// other processes: the allocator does it by itself before it refuses an allocation.
void ReleaseCachedMemory(c10::Device device);

}  // namespace tdserve
