// Moving and gathering many bytes.

#include <unistd.h>

#include <cstring>

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>

#include "core/device.h"
#include "core/memory.h"
#include "tests/benchmarks/raw_socket.h"

namespace tdserve::bench {
namespace {

// Copies pinned memory to the device, if that is an accelerator.
std::function<void()> HostToDevice(c10::Device device, int64_t bytes) {
  if (device.is_cpu()) return [] {};
  const at::Tensor pinned =
      ViewOf(c10::Storage({}, bytes, at::getHostAllocator(device.type())), at::kByte, 0, {bytes});
  return [=] { Require(CopyTo(pinned, device).ok(), "copying to the device"); };
}

}  // namespace

void Transfer(const std::string& device) {
  const ServerProcess server(device);
  const RawSocket socket;
  const c10::Device local = OpenDevice(device).value();
  const at::Tensor bytes = RandomBytes(256 * kMiB);
  const TensorDict td = TensorDict::FromEntries({{"x", bytes}}).value();
  const auto get = [&] { return server.client["td"].GetTensor("x").value(); };
  const auto copy = [&] {
    const at::Tensor result = Allocate(bytes.sizes(), at::kByte, at::kCPU).value();
    std::memcpy(result.mutable_data_ptr(), bytes.const_data_ptr(), bytes.nbytes());
  };
  const std::vector<double> ms = MedianMs(
      {[&] { Require(server.client.Put("td", td).ok(), "put"); }, [&] { socket.Put(bytes); }, get,
       [&] { socket.Get(); }, copy, HostToDevice(local, bytes.numel())},
      15);
  Require(get().equal(bytes) && socket.Get().equal(bytes), "the bytes come back");
  Report({"C++ put, 256 MiB", ms[0], "raw socket", ms[1], 1.8});
  Report({"C++ get, 256 MiB", ms[2], "raw socket", ms[3], 1.8});
  Report({"C++ get, 256 MiB", ms[2], "memcpy", ms[4]});
  if (!local.is_cpu()) Report({"C++ put, 256 MiB", ms[0], "host-to-device copy", ms[5]});
}

void GroupInCore(const std::string& device) {
  constexpr int64_t kRows = 1'000'000;
  const c10::Device local = OpenDevice(device).value();
  for (const auto& [groups, label] : {std::pair(10, "10"), std::pair(100'000, "100,000")}) {
    const at::Tensor key = at::randint(groups, {kRows}, at::kLong).to(local);
    const at::Tensor data = at::rand({kRows, 14}).to(local);
    const TensorDict td = TensorDict::FromEntries({{"key", key}, {"data", data}}, {kRows}).value();
    // Reading the last row waits for an accelerator.
    const auto ours = [&] {
      const Grouped grouped = td.GroupBy("key").value();
      return grouped.groups[grouped.groups.size() - 1].GetTensor("data")->cpu();
    };
    const auto in_torch = [&] {
      const at::Tensor counts =
          std::get<2>(at::_unique2(key, true, false, /*return_counts=*/true)).cpu();
      const at::Tensor order = key.argsort(/*stable=*/true, 0, /*descending=*/false);
      const std::vector<at::Tensor> keys =
          key.index_select(0, order).split_with_sizes(HostValues(counts));
      return data.index_select(0, order).split_with_sizes(HostValues(counts)).back().cpu();
    };
    const std::vector<double> ms = MedianMs({ours, in_torch}, 11);
    Require(ours().equal(in_torch()), "the groups agree");
    Report({absl::StrCat("group_by in core, 1,000,000 rows, ", label, " groups"), ms[0], "PyTorch",
            ms[1], 1.0 / 4});
  }
}

void Large(const std::string& device) {
  constexpr int64_t kMiBs = 3072;
  const auto sum = [](const at::Tensor& bytes) {
    return bytes.view(at::kLong).sum().item<int64_t>();
  };
  const ServerProcess server(device);
  const int64_t server_idle = MemoryOfProcess(server.process.pid(), "VmRSS");
  const int64_t client_idle = MemoryOfProcess(getpid(), "VmRSS");
  ResetPeakMemory();
  at::Tensor bytes = RandomBytes(kMiBs * kMiB);
  const int64_t expected = sum(bytes);
  Require(server.client.Put("td", TensorDict::FromEntries({{"x", bytes}}).value()).ok(), "put");
  bytes.reset();
  Require(sum(server.client["td"].GetTensor("x").value()) == expected, "the bytes come back");
  const auto report = [](const std::string& side, int64_t peak) {
    Report({"Peak memory over idle, 3 GiB in and out: " + side, static_cast<double>(peak) / kMiB,
            "the tensor", kMiBs, (kMiBs + 256.0) / kMiBs, "MiB"});
  };
  report("client", MemoryOfProcess(getpid(), "VmHWM") - client_idle);
  report("server", MemoryOfProcess(server.process.pid(), "VmHWM") - server_idle);
}

}  // namespace tdserve::bench
