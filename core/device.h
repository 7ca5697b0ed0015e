#pragma once

#include <cstdint>
#include <string_view>

#include <absl/status/statusor.h>
#include <c10/core/Device.h>

namespace tdserve {

// Finds the device that "auto", "cpu" or a name such as "cuda:0" stands for, loading libtorch's
// CUDA library if it is installed. "auto" is the first accelerator, or else the CPU. kInvalidValue,
// with the cause, for a device that is absent. Call it before anything else asks about CUDA.
absl::StatusOr<c10::Device> OpenDevice(std::string_view name);

// Whether the device still runs kernels. After an error such as an illegal access, a GPU never will
// again in this process. Being full is no failure.
absl::Status CheckDeviceWorks(c10::Device device);

// The memory of an accelerator or, for the CPU, of the machine or the container if that has less.
int64_t MemoryOf(c10::Device device);

}  // namespace tdserve
