#pragma once

#include <string_view>

#include <absl/status/statusor.h>
#include <c10/core/Device.h>

namespace tdserve {

// Finds the device that `name` stands for, initialises it, and checks that it runs a kernel. `name`
// is "cpu", a device such as "cuda:0", or "auto" for the first accelerator if there is one and
// otherwise the CPU. Fails with kInvalidValue if the name is unknown or the device is absent; the
// message gives the cause.
//
// tdserve links only libtorch's CPU libraries. This function loads the CUDA library from the same
// folder, as does the first download to a GPU. However, libtorch caches its first answer to whether
// CUDA is available. A program that asks that question, or that makes CUDA tensors of its own,
// should therefore call this before anything else:
//
//   absl::StatusOr<c10::Device> device = tdserve::OpenDevice("cuda:0");
absl::StatusOr<c10::Device> OpenDevice(std::string_view name);

}  // namespace tdserve
