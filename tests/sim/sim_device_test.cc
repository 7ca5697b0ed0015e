// The other tests trust the simulated device to catch these mistakes.

#include <csignal>

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "tests/support/testing.h"

namespace tdserve {
namespace {

at::Tensor Pinned(int64_t value) {
  return at::empty({8}, at::TensorOptions(at::kLong).pinned_memory(true)).fill_(value);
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
