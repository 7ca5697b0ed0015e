#include "core/device.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "core/errors.h"
#include "core/text.h"

namespace tdserve {
namespace {

// Loading the library registers CUDA with libtorch. It must be the one beside the libtorch in use.
absl::Status LoadCuda() {
  Dl_info torch{};
  dladdr(reinterpret_cast<void*>(&at::accelerator::deviceCount), &torch);
  const std::filesystem::path library =
      std::filesystem::path(torch.dli_fname).replace_filename("libtorch_cuda.so");
  if (std::error_code error; !std::filesystem::exists(library, error)) {
    return Error(Reason::kInvalidValue, "this libtorch is a CPU build: there is no ",
                 library.string());
  }
  if (dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr) return absl::OkStatus();
  return Error(Reason::kInvalidValue, "cannot load CUDA: ", dlerror());  // NOLINT(*-mt-unsafe)
}

int CountDevices(c10::DeviceType type) {
  return c10::impl::hasDeviceGuardImpl(type) ? c10::impl::getDeviceGuardImpl(type)->deviceCount()
                                             : 0;
}

absl::StatusOr<c10::Device> ParseDevice(std::string_view name) {
  try {
    const c10::Device device{std::string(name)};
    if (device.is_cpu()) return c10::Device(c10::kCPU);
    if (!device.is_meta()) return device.has_index() ? device : c10::Device(device.type(), 0);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): reported below.
  }
  return Error(Reason::kInvalidValue, "unknown device ", Quote(name),
               "; expected auto, cpu or cuda:N");
}

absl::StatusOr<c10::Device> FindDevice(std::string_view name) {
  if (name == "auto") {
    LoadCuda().IgnoreError();
    for (const c10::DeviceType type : {c10::kCUDA, c10::kPrivateUse1}) {
      if (CountDevices(type) > 0) return c10::Device(type, 0);
    }
    return c10::Device(c10::kCPU);
  }
  TD_ASSIGN_OR_RETURN(const c10::Device device, ParseDevice(name));
  if (device.is_cpu()) return device;
  const std::string context = absl::StrCat("device ", device.str(), " is not available");
  if (device.is_cuda()) TD_RETURN_IF_ERROR(WithContext(LoadCuda(), context));
  const int count = CountDevices(device.type());
  if (device.index() < count) return device;
  if (count > 0) return Error(Reason::kInvalidValue, context, ": there are only ", count);
  return Error(Reason::kInvalidValue, context,
               ": no such accelerator was found; is its driver installed?");
}

}  // namespace

absl::StatusOr<c10::Device> OpenDevice(std::string_view name) {
  return CatchErrors([&]() -> absl::StatusOr<c10::Device> {
    TD_ASSIGN_OR_RETURN(const c10::Device device, FindDevice(name));
    // Starts the allocator, and shows now rather than in the first call that kernels run.
    TD_RETURN_IF_ERROR(CheckDeviceWorks(device));
    return device;
  });
}

absl::Status CheckDeviceWorks(c10::Device device) {
  const absl::Status status = CatchErrors([&] {
    at::zeros({1}, at::TensorOptions(device)).cpu();
    return absl::OkStatus();
  });
  return ReasonOf(status) == Reason::kOutOfMemory ? absl::OkStatus() : status;
}

int64_t MemoryOf(c10::Device device) {
  if (!device.is_cpu()) {
    return static_cast<int64_t>(
        c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).second);
  }
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace tdserve
