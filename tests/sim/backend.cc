// Presents the Machine to libtorch as allocators, streams and events.

#include <array>
#include <atomic>
#include <cstring>

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "tests/sim/machine.h"

namespace tdserve::sim {
namespace {

constexpr c10::StreamId kPoolStreams = 1024;

thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, kDeviceCount> current_streams = {};

bool HasOldDriver() { return NumberIn("TDSERVE_SIM_OLD_DRIVER") == 1; }

void StartContext() { Locked()->has_context.at(current_device) = true; }

// As c10::cuda::SetDevice does: a change of device starts the new one.
void Select(c10::DeviceIndex device) {
  if (std::exchange(current_device, device) != device) StartContext();
}

// As libtorch's CUDA events do: they select their device, and then the one that was current.
void Visit(c10::DeviceIndex device) {
  const c10::DeviceIndex current = current_device;
  Select(device);
  Select(current);
}

c10::DataPtr Allocate(size_t size, c10::Device device) {
  if (size == 0) return {nullptr, device};
  StartContext();
  void* address = Locked()->Allocate(size, /*pinned=*/device.is_cpu());
  return {address, address, [](void* freed) { Locked()->Free(freed); }, device};
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override { return Allocate(size, {kSim, current_device}); }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not simulated"); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    StartContext();
    Locked()->allocator.EmptyCache();
  }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    constexpr auto kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const Locked machine;
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[kAllPools].current = machine->allocator.allocated_bytes();
    stats.allocated_bytes[kAllPools].allocated = machine->allocator.ever_allocated_bytes();
    stats.reserved_bytes[kAllPools].current = machine->allocator.reserved_bytes();
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    const Locked machine;
    const int64_t free = machine->UsableBytes() - machine->allocator.reserved_bytes();
    return {std::max<int64_t>(free, 0), machine->capacity};
  }
};

class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t size) override { return Allocate(size, c10::kCPU); }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  void init() const override { TORCH_CHECK(!HasOldDriver(), "the sim driver is too old"); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return at::getHostAllocator(kSim); }
  bool isPinnedPtr(const void* address) const override {
    const Locked machine;
    const Block* block = machine->Find(address);
    return block != nullptr && block->address == block->bytes;
  }
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return HasOldDriver() ? 0 : kDeviceCount;
  }

  c10::Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDeviceCount, "invalid device ordinal");
    if (device.has_index()) Select(device.index());
  }
  // A DeviceGuard ends with this, which on CUDA selects a device lazily, without a context.
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device old = getDevice();
    setDevice(device);
    return old;
  }

  c10::Stream getStream(c10::Device device) const override {
    if (!device.has_index()) device = getDevice();
    return c10::Stream(c10::Stream::UNSAFE, device, current_streams.at(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> next = 0;
    return c10::Stream(c10::Stream::UNSAFE, device, 1 + (next++ % kPoolStreams));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream old = getStream(stream.device());
    current_streams.at(stream.device_index()) = stream.id();
    return old;
  }
  bool queryStream(const c10::Stream& stream) const override {
    const Locked machine;
    return machine->IsDone(machine->Record(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const Locked machine;
    machine->Synchronize(machine->Record(stream));
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    Visit(device);
    Locked()->SynchronizeDevice(device);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    Visit(stream.device_index());
    delete static_cast<Mark*>(std::exchange(*event, new Mark(Locked()->Record(stream))));
  }
  void block(void* event, const c10::Stream& stream) const override {
    Visit(stream.device_index());
    Locked()->WaitInStream(stream, *static_cast<Mark*>(event));
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || Locked()->IsDone(*static_cast<Mark*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) Locked()->Synchronize(*static_cast<Mark*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex device) const noexcept override {
    if (event != nullptr) Visit(device);
    delete static_cast<Mark*>(event);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

[[maybe_unused]] const bool kRegistered = [] {
  c10::register_privateuse1_backend("sim");
  c10::SetAllocator(kSim, new DeviceAllocator);
  at::setHostAllocator(kSim, new PinnedAllocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace
}  // namespace tdserve::sim
