#pragma once

#include <absl/status/statusor.h>
#include <c10/core/Device.h>

// Which devices libtorch has here. Asking about CUDA loads it the first time, and is cheap
// afterwards.

namespace tdserve {

// At least one, or the reason why there is none.
absl::StatusOr<int> CountDevices(c10::DeviceType type);

// kInvalidValue, with the cause, if the device is absent.
absl::Status CheckAvailable(c10::Device device);

}  // namespace tdserve
