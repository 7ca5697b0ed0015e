// Moving many bytes.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "core/memory/memory.h"
#include "tdserve/device.h"
#include "tests/benchmarks/raw_socket.h"

namespace tdserve::bench {
namespace {

// One copy each way between pinned memory and an accelerator, which on a GPU is a cudaMemcpy.
std::vector<std::function<void()>> PinnedCopies(c10::Device device, int64_t bytes) {
  if (device.is_cpu()) return {};
  const c10::DeviceGuard guard(device);
  const at::Tensor pinned =
      ViewOf(c10::Storage({}, bytes, at::getHostAllocator(device.type())), at::kByte, 0, {bytes});
  const at::Tensor on_device = Allocate({bytes}, at::kByte, device).value();
  return {[=] { on_device.copy_(pinned); }, [=] { pinned.copy_(on_device); }};
}

}  // namespace

void Transfer(const std::string& device) {
  const ServerProcess server(device);
  const std::array sockets = {RawSocket(256 * kMiB), RawSocket(kMiB), RawSocket(kMiB / 4)};
  const c10::Device local = OpenDevice(device).value();
  const at::Tensor bytes = RandomBytes(256 * kMiB);
  const TensorDict td = TensorDict::FromEntries({{"x", bytes}}).value();
  const auto copy = [&] {
    const at::Tensor result = Allocate(bytes.sizes(), at::kByte, at::kCPU).value();
    std::memcpy(result.mutable_data_ptr(), bytes.const_data_ptr(), bytes.nbytes());
  };
  struct Way {
    std::string name;
    Transport transport;
    double target;  // Against the raw socket.
  };
  for (const Way& way :
       {Way{"direct", Transport::kDirect, 1.1}, Way{"shared", Transport::kShared, 0.5},
        Way{"grpc", Transport::kGrpc, 1.8}}) {
    if (way.transport != Transport::kDirect && !IsOneHost()) continue;
    const Client client =
        Client::Connect(server.process.address(), {.transport = way.transport}).value();
    const auto get = [&] { return client["td"].GetTensor("x").value(); };
    std::vector<std::function<void()>> contenders = {
        [&] { Require(client.Put("td", td).ok(), "put"); }, get, copy};
    for (const RawSocket& socket : sockets) {
      contenders.emplace_back([&] { socket.Put(bytes); });
      contenders.emplace_back([&] { socket.Get(); });
    }
    std::ranges::copy(PinnedCopies(local, bytes.numel()), std::back_inserter(contenders));
    const std::vector<Figure> ms = MedianMs(contenders, 9);
    Require(get().equal(bytes) && sockets.back().Get().equal(bytes), "the bytes come back");
    const std::string putting = "C++ put, 256 MiB, " + way.name;
    const std::string getting = "C++ get, 256 MiB, " + way.name;
    Report({putting, ms[0], "raw socket", std::min({ms[3], ms[5], ms[7]}), way.target});
    Report({getting, ms[1], "raw socket", std::min({ms[4], ms[6], ms[8]}), way.target});
    if (way.transport == Transport::kShared) Report({getting, ms[1], "memcpy", ms[2], 2.2});
    if (local.is_cpu()) continue;
    Report({putting, ms[0], "pinned copy to the device", ms[9]});
    Report({getting, ms[1], "pinned copy from it", ms[10]});
  }
}

// TensorDictStore has no C++ client, so workloads.py fills in its time from Python.
void Leaves(const std::string& device) {
  const ServerProcess server(device);
  for (const auto& [count, bytes] : {std::pair<int, int64_t>(8, 8 * kMiB), {1000, 1024}}) {
    TensorDict td;
    for (int i = 0; i < count; ++i)
      Require(td.Set(absl::StrCat("leaf", i), RandomBytes(bytes)).ok(), "set");
    const RemoteTensorDict remote = server.client.Put("td", td).value();
    const Figure ms = MedianMs({[&] { Require(remote.Fetch().ok(), "fetch"); }}, 15).front();
    Require(remote.Fetch().value().GetTensor("leaf7").value().equal(td.GetTensor("leaf7").value()),
            "the bytes come back");
    Report({.work = "C++ get", .ours = ms});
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
