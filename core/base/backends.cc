#include "core/base/backends.h"

#include <dlfcn.h>

#include <filesystem>

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "core/base/errors.h"

namespace tdserve {
namespace {

// Loading the library registers CUDA with libtorch. It must be the one beside the libtorch in use.
absl::Status LoadCuda() {
  Dl_info torch{};
  dladdr(reinterpret_cast<void*>(&at::accelerator::deviceCount), &torch);
  const std::filesystem::path library =
      std::filesystem::path(torch.dli_fname).replace_filename("libtorch_cuda.so");
  if (std::error_code error; !std::filesystem::exists(library, error)) {
    if (c10::impl::hasDeviceGuardImpl(c10::kCUDA)) return absl::OkStatus();  // It is linked in.
    return Error(Reason::kInvalidValue, "this libtorch is a CPU build: there is no ",
                 library.string());
  }
  if (dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr) return absl::OkStatus();
  return Error(Reason::kInvalidValue, "cannot load CUDA: ", dlerror());  // NOLINT(*-mt-unsafe)
}

}  // namespace

absl::StatusOr<int> CountDevices(c10::DeviceType type) {
  if (type == c10::kCUDA) {
    static const auto* const loaded = new absl::Status(LoadCuda());
    TD_RETURN_IF_ERROR(*loaded);
  }
  if (!c10::impl::hasDeviceGuardImpl(type))
    return Error(Reason::kInvalidValue, "this libtorch has no such accelerator");
  if (const c10::DeviceIndex count = c10::impl::getDeviceGuardImpl(type)->deviceCount(); count > 0)
    return count;
  // Counting hides a missing or an old driver. Starting the backend throws the driver's own words.
  const absl::Status started = CatchErrors([&] {
    at::globalContext().lazyInitDevice(type);
    return absl::OkStatus();
  });
  return Error(Reason::kInvalidValue,
               started.ok() ? "no such accelerator was found" : started.message());
}

absl::Status CheckAvailable(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return absl::OkStatus();
  const absl::StatusOr<int> count = CountDevices(device.type());
  if (count.ok() && device.index() < *count) return absl::OkStatus();
  return Error(Reason::kInvalidValue, "device ", device.str(), " is not available: ",
               count.ok() ? absl::StrCat("there are only ", *count) : count.status().message());
}

}  // namespace tdserve
