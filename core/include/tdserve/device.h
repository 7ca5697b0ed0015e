#pragma once

#include <string_view>

#include <absl/status/statusor.h>
#include <c10/core/Device.h>

namespace tdserve {

// Finds and starts the device that "auto", "cpu" or a name such as "cuda:0" stands for. "auto" is
// the first accelerator, or else the CPU. kInvalidValue, with the cause, for one that is absent.
//
// tdserve links only libtorch's CPU libraries, and this loads the CUDA one that lies beside them.
// Fetching to a GPU loads it too, but libtorch remembers the first answer to whether it has CUDA:
// call this first thing in a program that asks, or that makes CUDA tensors of its own.
absl::StatusOr<c10::Device> OpenDevice(std::string_view name);

}  // namespace tdserve
