#pragma once

#include <cstdint>

// A simulated accelerator, "sim:0" and "sim:1", on libtorch's PrivateUse1 backend. Linking or
// preloading the library registers it. It runs the very code that a GPU does, and is strict where a
// GPU would only sometimes fail:
//  - Touching its memory from the host crashes, and mixing devices throws.
//  - Asynchronous copies happen as late as stream order allows.
//  - It aborts if a copy stream touches memory without having waited for the allocation and for the
//    kernels that wrote it, or if either end of a copy is freed before the host has seen it end.
//  - Kernels refuse the unsigned and float8 dtypes, which CUDA kernels often lack.
//  - Its allocator caches and fragments; see caching_allocator.h.
//  - A device gets a context wherever libtorch would give a GPU one.
// It cannot see races between kernels on different streams, or device-side asserts.
//
// Variables, for a process that it is preloaded into:
//   TDSERVE_SIM_CAPACITY    Its memory, in bytes.
//   TDSERVE_SIM_NEIGHBOUR   A file. Another process holds as much of that memory as the file is
//   long. TDSERVE_SIM_FATAL_SIZE  Once it is asked for this many bytes, it fails for good.
//   TDSERVE_SIM_HANG_SIZE   Once it is asked for this many bytes, it hangs for good.
//   TDSERVE_SIM_OLD_DRIVER  If 1, it counts no devices, and says why only when it is started.

namespace tdserve::sim {

struct Counters {
  int64_t host_to_device_bytes = 0;
  int64_t device_to_host_bytes = 0;
  int64_t transfers = 0;  // Copies between host and device.
  int64_t syncs = 0;      // Times that the host waited for the device.
  int64_t kernels = 0;    // Copies within the device included.
};

// Returns the counters and zeroes them.
Counters TakeCounters();

int64_t AllocatedBytes();

// Returns the most that was allocated at once, and starts anew.
int64_t TakePeakBytes();

// Returns whether the device of that index has been given a context, and takes that away.
bool TakeContext(int device);

// While it hangs, no event completes and whatever waits for the device blocks.
void SetHung(bool hung);

inline constexpr int64_t kDefaultCapacity = int64_t{8} << 30;
void SetCapacity(int64_t bytes);

}  // namespace tdserve::sim
