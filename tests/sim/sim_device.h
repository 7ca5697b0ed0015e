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
//  - Once it is asked for as many bytes as the variable TDSERVE_SIM_FATAL_SIZE says, it fails for
//  good.
// It cannot see races between kernels on different streams, or device-side asserts.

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

inline constexpr int64_t kDefaultCapacity = int64_t{8} << 30;
void SetCapacity(int64_t bytes);

}  // namespace tdserve::sim
