#include "core/device/device.h"

#include <unistd.h>

#include <algorithm>

#include <ATen/ops/zeros.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "core/base/backends.h"
#include "core/base/cgroup.h"
#include "core/base/errors.h"
#include "core/base/text.h"

namespace tdserve {
namespace {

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
  if (name == "auto") return FindAccelerator().value_or(c10::kCPU);
  TD_ASSIGN_OR_RETURN(const c10::Device device, ParseDevice(name));
  TD_RETURN_IF_ERROR(CheckAvailable(device));
  return device;
}

}  // namespace

absl::StatusOr<c10::Device> FindAccelerator() {
  const absl::Status cuda = CountDevices(c10::kCUDA).status();
  if (cuda.ok()) return c10::Device(c10::kCUDA, 0);
  if (!c10::impl::hasDeviceGuardImpl(c10::kPrivateUse1)) return cuda;
  TD_RETURN_IF_ERROR(CountDevices(c10::kPrivateUse1).status());
  return c10::Device(c10::kPrivateUse1, 0);
}

bool MachineHasAccelerator() {
  // NVIDIA's kernel driver makes this file, and a container has it only if it was given a GPU.
  return access("/dev/nvidiactl", F_OK) == 0 || c10::impl::hasDeviceGuardImpl(c10::kPrivateUse1);
}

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
    const c10::DeviceGuard guard(device);
    return static_cast<int64_t>(
        c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).second);
  }
  return std::min(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), CgroupMemoryLimit("/"));
}

AllocatorUsage UsageOf(c10::Device device) {
  if (device.is_cpu()) return {};
  constexpr auto kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const auto stats = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
  return {.allocated_bytes = stats.allocated_bytes[kAllPools].current,
          .reserved_bytes = stats.reserved_bytes[kAllPools].current,
          .ever_allocated_bytes = stats.allocated_bytes[kAllPools].allocated};
}

void ReleaseCachedMemory(c10::Device device) {
  const c10::DeviceGuard guard(device);
  c10::getDeviceAllocator(device.type())->emptyCache();
}

}  // namespace tdserve
