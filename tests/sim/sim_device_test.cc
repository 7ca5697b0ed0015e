// The other tests trust the simulated device to catch these mistakes.

#include <csignal>

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "core/memory/memory.h"
#include "tests/sim/caching_allocator.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

at::Tensor Pinned(int64_t value) {
  // TensorOptions::pinned_memory would pick CUDA, where libtorch has that.
  const c10::Storage storage({}, 64, at::getHostAllocator(SimDevice().type()));
  return ViewOf(storage, at::kLong, 0, {8}).fill_(value);
}

c10::Stream NewStream() {
  return c10::impl::VirtualGuardImpl(SimDevice().type()).getStreamFromGlobalPool(SimDevice());
}

void WaitForCompute(c10::Stream stream) {
  c10::Event event(stream.device_type());
  event.record(c10::Stream(c10::Stream::DEFAULT, stream.device()));
  event.block(stream);
}

void CopyOn(c10::Stream stream, const at::Tensor& from, const at::Tensor& to) {
  const c10::StreamGuard guard(stream);
  to.copy_(from, /*non_blocking=*/true);
}

TEST(SimDevice, CountsBytesTransfersSyncsAndKernels) {
  sim::TakeCounters();
  const at::Tensor doubled = at::ones({100}).to(SimDevice()).mul_(2);
  EXPECT_EQ(doubled.narrow(0, 0, 10).cpu().sum().item<float>(), 20);
  const sim::Counters counters = sim::TakeCounters();
  EXPECT_EQ(counters.host_to_device_bytes, 400);
  EXPECT_EQ(counters.device_to_host_bytes, 40);
  EXPECT_EQ(counters.transfers, 2);
  EXPECT_EQ(counters.syncs, 2);
  EXPECT_EQ(counters.kernels, 1);
}

TEST(SimDevice, RefusesMixedDevicesAndRareDtypes) {
  const at::Tensor x = at::ones({4}).to(SimDevice());
  EXPECT_THROW(x.add(at::ones({4})), c10::Error);
  EXPECT_THROW(x.add(x.to("sim:1")), c10::Error);
  EXPECT_THROW(x.to(at::kUInt32).index_select(0, Longs({0}).to(SimDevice())), c10::Error);
}

TEST(SimDevice, AsynchronousCopiesAreAsLateAsIsLegal) {
  const at::Tensor staging = Pinned(1);
  const at::Tensor x = at::empty({8}, at::TensorOptions(at::kLong).device(SimDevice()));
  const at::Tensor back = Pinned(0);
  const c10::Stream stream = NewStream();
  WaitForCompute(stream);
  CopyOn(stream, staging, x);
  CopyOn(stream, x, back);
  staging.fill_(2);
  EXPECT_EQ(back[0].item<int64_t>(), 0);
  stream.synchronize();
  EXPECT_EQ(back[0].item<int64_t>(), 2);
}

TEST(SimDevice, ASmallTensorInAFreedBlockWastesItUnlessSegmentsAreExpandable) {
  constexpr int64_t kGiB = int64_t{1} << 30;
  for (const bool expandable : {false, true}) {
    sim::CachingAllocator allocator;
    const std::array<char, 3> ids = {};
    ASSERT_TRUE(allocator.Allocate(&ids.at(0), 40 * kGiB, 78 * kGiB, expandable));
    allocator.Free(&ids.at(0));
    ASSERT_TRUE(allocator.Allocate(&ids.at(1), kGiB / 32, 78 * kGiB, expandable));
    EXPECT_EQ(allocator.reserved_bytes(), 40 * kGiB);
    EXPECT_EQ(allocator.Allocate(&ids.at(2), 41 * kGiB, 78 * kGiB, expandable), expandable);
  }
}

TEST(SimDevice, AnUnguardedEventStartsTheCurrentDevice) {
  const c10::Stream stream(c10::Stream::DEFAULT, c10::Device("sim:1"));
  sim::TakeContext(0);
  c10::Event(stream.device_type()).record(stream);
  EXPECT_TRUE(sim::TakeContext(0));
}

TEST(SimDeviceDeathTest, TouchingItsMemoryFromTheHostCrashes) {
  const at::Tensor x = at::ones({4}).to(SimDevice());
  EXPECT_EXIT(std::cerr << *x.const_data_ptr<float>(), testing::KilledBySignal(SIGSEGV), "");
}

TEST(SimDeviceDeathTest, ACopyStreamMustWaitForTheAllocationAndTheKernel) {
  const c10::Stream stream = NewStream();
  const at::Tensor x = Pinned(1).to(SimDevice());
  EXPECT_DEATH(CopyOn(stream, x, Pinned(0)), "did not wait for an allocation");
  WaitForCompute(stream);
  x.add_(1);
  EXPECT_DEATH(CopyOn(stream, x, Pinned(0)), "did not wait for a kernel");
  stream.synchronize();
}

TEST(SimDeviceDeathTest, BothEndsOfACopyMustOutliveIt) {
  const c10::Stream stream = NewStream();
  at::Tensor x = Pinned(1).to(SimDevice());
  at::Tensor staging = Pinned(0);
  WaitForCompute(stream);
  CopyOn(stream, x, staging);
  EXPECT_DEATH(x.reset(), "freed before its copy");
  EXPECT_DEATH(staging.reset(), "freed before its copy");
  stream.synchronize();
}

}  // namespace
}  // namespace tdserve
