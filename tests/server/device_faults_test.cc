// What goes wrong only on a GPU, shown on the simulated device. The faults that take a whole
// process are in test_device_faults.py.

#include <cstdlib>

#include <absl/cleanup/cleanup.h>
#include <absl/synchronization/notification.h>

#include "core/base/errors.h"
#include "core/device/downloader.h"
#include "core/memory/memory.h"
#include "tests/support/test_server.h"

namespace tdserve {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

TensorDict Holding(int64_t bytes) { return Dict({{"x", Counting({bytes / 8})}}); }

// Rows of about 1 KiB and of odd lengths, which are gathered byte by byte: the most indices for
// their size.
TensorDict RaggedBytes(int64_t rows) {
  const at::Tensor offsets = Counting({rows + 1}).mul(1024);
  offsets.slice(0, 1, rows, 2).add_(1);
  const at::Tensor values = at::ones({rows * 1024}, at::kByte);
  return Dict({{"tokens", JaggedTensor::Create(values, offsets).value()},
               {"uid", Counting({rows}).remainder(100)}},
              {rows});
}

TEST(DeviceMemory, ReservedBytesAreReportedAndGivenBackOnceTheyLieIdle) {
  FakeClock clock;
  const TestServer server("sim:0", {.clock = clock.AsFunction()});
  const auto reserved = [&] { return server.client().GetStatus().value().reserved_bytes; };
  server.Put(Holding(96 * kMiB));
  EXPECT_GE(reserved(), 96 * kMiB);
  ASSERT_OK(server.client().Delete("td"));
  EXPECT_TRUE(Eventually([&] {
    clock.Advance(absl::Seconds(5));
    return reserved() < kMiB;
  }));
  EXPECT_EQ(TestServer("cpu").client().GetStatus()->reserved_bytes, 0);
}

TEST(DeviceMemory, ScratchStaysWithinItsBoundAndShrinksToTheRoomLeft) {
  const TensorDict td = RaggedBytes(1 << 16).To(SimDevice()).value();
  const auto peak_with_budget = [&](int64_t max_bytes) {
    const MemoryBudget budget(1024 * kMiB, max_bytes, 1024 * kMiB);
    const MemoryBudget::Scope scope(budget, MemoryBudget::Use::kRead);
    const int64_t before = sim::AllocatedBytes();
    sim::TakePeakBytes();
    EXPECT_OK(td.GroupBy("uid"));
    return sim::TakePeakBytes() - before;
  };
  // The result takes 64 MiB, and its keys and indices one more.
  EXPECT_LE(peak_with_budget(1024 * kMiB), (65 + 32 + 1) * kMiB);
  EXPECT_LE(peak_with_budget(70 * kMiB), 70 * kMiB);
}

TEST(DeviceMemory, GroupByIsRefusedIfItsSortWouldPassTheBudget) {
  for (const c10::ScalarType dtype : {at::kLong, at::kByte, at::kFloat}) {
    for (const int64_t width : {1, 3}) {
      SCOPED_TRACE(absl::StrCat(c10::toString(dtype), ", ", width));
      const at::Tensor key = Counting({100'000, width}).remainder(99).to(dtype);
      const TensorDict td = Dict({{"key", key}}, {100'000}).To(SimDevice()).value();
      // Whatever the budget, the call is refused or stays within it.
      int refusals = 0;
      for (int64_t max_bytes = 4 * kMiB;; max_bytes += kMiB) {
        const MemoryBudget budget(1024 * kMiB, max_bytes, 1024 * kMiB);
        const MemoryBudget::Scope scope(budget, MemoryBudget::Use::kRead);
        const int64_t before = sim::AllocatedBytes();
        sim::TakePeakBytes();
        const absl::Status status = td.GroupBy("key").status();
        ASSERT_LE(sim::TakePeakBytes() - before, max_bytes);
        ASSERT_EQ(budget.used_bytes(SimDevice()), 0);
        if (status.ok()) break;
        ASSERT_TRUE(IsError(status, Reason::kOutOfMemory, "scratch memory"));
        ++refusals;
      }
      EXPECT_GT(refusals, 0);
    }
  }
}

TEST(DeviceMemory, TheDriversOwnRefusalIsNoInternalError) {
  EXPECT_ERROR(
      CatchErrors([]() -> absl::Status { TORCH_CHECK(false, "CUDA error: out of memory"); }),
      kOutOfMemory, "CUDA error");
}

TEST(SecondDevice, AServerOnItNeverStartsTheFirst) {
  FakeClock clock;
  sim::TakeContext(0);
  {
    const TestServer server("sim:1", {.clock = clock.AsFunction()});
    // The pool must grow: only pinning new memory starts a device.
    std::vector<StagingBuffer> held(62);
    for (StagingBuffer& buffer : held) buffer = CopyStream(c10::Device("sim:1")).TakeBuffer();
    const RemoteTensorDict td = server.Put(RaggedBytes(1 << 12));
    EXPECT_OK(td.GroupBy("uid")->Fetch());
    EXPECT_OK(td.Sample(8));
    EXPECT_OK(td.GetPadded("tokens"));
    EXPECT_OK(server.client().Delete("td"));
    EXPECT_TRUE(Eventually([&] {
      clock.Advance(absl::Hours(1));
      return server.client().GetStatus()->reserved_bytes < kMiB;
    }));
  }
  EXPECT_TRUE(sim::TakeContext(1));
  EXPECT_FALSE(sim::TakeContext(0));
}

TEST(HungDevice, IsReportedOnceItsTimeoutHasPassed) {
  absl::Notification reported;
  absl::Status cause;
  TestServer server("sim:0", {.on_device_failure =
                                  [&](const absl::Status& status) {
                                    cause = status;
                                    reported.Notify();
                                  },
                              .device_timeout = absl::Seconds(1)});
  {
    sim::SetHung(true);
    const absl::Cleanup recover = [] { sim::SetHung(false); };
    ASSERT_TRUE(reported.WaitForNotificationWithTimeout(absl::Minutes(1)));
  }
  EXPECT_TRUE(IsError(cause, Reason::kInternal, "sim:0 has failed: it has not answered for 1s"));
  EXPECT_EQ(server.Stop(), cause);
}

// The chunks of a download, all held at once as by a receiver that reads none.
std::vector<absl::Cord> Download(const at::Tensor& tensor) {
  Downloader downloader;
  EXPECT_OK(downloader.Append({tensor}, 0));
  std::vector<absl::Cord> chunks;
  while (!downloader.done()) chunks.push_back(downloader.Next());
  return chunks;
}

bool IsPinned(const absl::Cord& chunk) {
  return at::globalContext().isPinnedPtr(chunk.chunk_begin()->data(), c10::kPrivateUse1);
}

TEST(Download, ChunksReferToThePinnedBuffersUntilTooManyAreHeld) {
  const at::Tensor expected = Counting({40 * kChunkBytes / 8});
  const at::Tensor on_device = expected.to(SimDevice());
  for (int round = 0; round < 2; ++round) {
    const std::vector<absl::Cord> chunks = Download(on_device);
    EXPECT_EQ(PinnedBuffersInUse(), 0);
    absl::Cord whole;
    int64_t pinned_bytes = 0;
    for (const absl::Cord& chunk : chunks) {
      whole.Append(chunk);
      if (IsPinned(chunk)) pinned_bytes += static_cast<int64_t>(chunk.size());
    }
    EXPECT_EQ(pinned_bytes, 32 * kChunkBytes);
    EXPECT_TRUE(whole == std::string_view(static_cast<const char*>(expected.const_data_ptr()),
                                          expected.nbytes()));
  }
}

class Weights : public ServerTest {};
ON_EACH_DEVICE(Weights);

// TDSERVE_TEST_WEIGHT_BYTES makes this as large as a real model.
TEST_P(Weights, GoFromTheDeviceAndComeBackToIt) {
  constexpr int64_t kLayers = 32;
  const char* given = std::getenv("TDSERVE_TEST_WEIGHT_BYTES");  // NOLINT(concurrency-mt-unsafe)
  const int64_t words = (given != nullptr ? std::stoll(given) : 24 * kMiB) / kLayers / 8;
  const auto layer = [&](int64_t index) {
    return at::arange(index * words, (index + 1) * words, at::kLong).to(device());
  };
  TensorDict weights;
  for (int64_t i = 0; i < kLayers; ++i)
    ASSERT_OK(weights.Set(absl::StrCat(i), layer(i).view(at::kBFloat16)));
  const TensorDict fetched = Put(weights).Fetch({.device = device()}).value();
  for (int64_t i = 0; i < kLayers; ++i) {
    const at::Tensor tensor = fetched.GetTensor(absl::StrCat(i)).value();
    EXPECT_EQ(tensor.device(), device());
    EXPECT_TRUE(tensor.view(at::kLong).equal(layer(i))) << i;
  }
}

TEST(AbsentDevice, FetchingToItSaysWhy) {
  const TestServer server("cpu");
  const RemoteTensorDict td = server.Put(Holding(8));
  EXPECT_ERROR(td.Fetch({.device = c10::Device("cuda:99")}), kInvalidValue,
               "device cuda:99 is not available: ");
  EXPECT_ERROR(td.Fetch({.device = c10::Device("sim:2")}), kInvalidValue, "there are only 2");
  EXPECT_ERROR(Holding(8).To(c10::Device("cuda:99")), kInvalidValue, "is not available");
}

}  // namespace
}  // namespace tdserve
