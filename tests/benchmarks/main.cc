// The benchmarks. docs/benchmarks.md describes the method.

#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <thread>

#include <ATen/Context.h>
#include <ATen/ops/randint.h>
#include <CLI/CLI.hpp>
#include <absl/strings/str_format.h>

#include "core/memory.h"
#include "tests/benchmarks/raw_socket.h"

namespace tdserve::bench {
namespace {

double InMiB(int64_t bytes) { return static_cast<double>(bytes) / kMiB; }

at::Tensor RandomBytes(int64_t size) {
  const at::Tensor words = Allocate({size / 8}, at::kLong, at::kCPU).value().random_();
  return words.view(at::kByte);
}

void Transfer(const std::string& device) {
  const ServerProcess server(device);
  const RawSocket socket;
  const at::Tensor bytes = RandomBytes(256 * kMiB);
  const TensorDict td = TensorDict::FromEntries({{"x", bytes}}).value();
  const auto get = [&] { return server.client["td"].GetTensor("x").value(); };
  const std::vector<double> ms = MedianMs(
      {[&] { socket.Put(bytes); }, [&] { Require(server.client.Put("td", td).ok(), "put"); },
       [&] { socket.Get(); }, get},
      15);
  Require(get().equal(bytes) && socket.Get().equal(bytes), "the bytes come back");
  absl::PrintF("\n%-16s %12s %12s %8s\n", "256 MiB", "raw socket", "tdserve", "ratio");
  absl::PrintF("%-16s %9.1f ms %9.1f ms %8.2f\n", "put", ms[0], ms[1], ms[1] / ms[0]);
  absl::PrintF("%-16s %9.1f ms %9.1f ms %8.2f\n", "get", ms[2], ms[3], ms[3] / ms[2]);
}

// Rollouts of 1 to 128 tokens, eight to a uid.
TensorDict Rollouts(int64_t rows, bool lazy) {
  const at::Tensor offsets = at::randint(1, 129, {rows + 1}, at::kLong);
  offsets[0].zero_();
  offsets.cumsum_(0);
  std::vector<NonTensorValue> uids;
  uids.reserve(rows);
  for (int64_t row = 0; row < rows; ++row) uids.emplace_back(absl::StrCat("uid", row % (rows / 8)));
  const at::Tensor tokens = at::randint(50'000, {offsets[rows].item<int64_t>()}, at::kLong);
  TensorDict dense =
      TensorDict::FromEntries({{"tokens", JaggedTensor::Create(tokens, offsets).value()},
                               {"uid", NonTensor::Stack(uids)},
                               {"reward", at::randint(2, {rows}, at::kFloat)}},
                              {rows})
          .value();
  if (!lazy) return dense;
  TensorDict stack = TensorDict::LazyStack(std::vector<TensorDict>(rows)).value();
  Require(stack.Update(dense).ok(), "making a lazy stack");
  return stack;
}

// The milliseconds of put, fetch, padded get and group_by, and then the MiB that the server grew
// by.
std::vector<double> MeasureRagged(const std::string& device, int64_t rows, bool lazy) {
  const ServerProcess server(device);
  const int64_t idle = MemoryOfProcess(server.process.pid(), "VmRSS");
  const TensorDict td = Rollouts(rows, lazy);
  const RemoteTensorDict remote = server.client["td"];
  std::vector<double> figures = MedianMs(
      {[&] { Require(server.client.Put("td", td).ok(), "put"); },
       [&] { Require(remote.Fetch().ok(), "fetch"); },
       [&] { Require(remote.GetPadded("tokens").ok(), "padded get"); },
       [&] { Require(std::ssize(remote.GroupBy("uid").value().groups) == rows / 8, "group_by"); }},
      7);
  Require(remote.GetPadded("tokens").value().equal(td.GetPadded("tokens").value()),
          "the tokens come back");
  figures.push_back(InMiB(MemoryOfProcess(server.process.pid(), "VmHWM") - idle));
  return figures;
}

void Ragged(const std::string& device) {
  for (const bool lazy : {false, true}) {
    const std::vector<double> few = MeasureRagged(device, 10'000, lazy);
    const std::vector<double> many = MeasureRagged(device, 100'000, lazy);
    absl::PrintF("\n%-16s %12s %12s %8s\n", lazy ? "lazy stack" : "jagged entry", "10,000 rows",
                 "100,000 rows", "ratio");
    const std::array titles = {"put", "fetch", "padded get", "group_by", "server's peak"};
    for (size_t i = 0; i < titles.size(); ++i) {
      const char* unit = i + 1 < titles.size() ? "ms" : "MiB";
      absl::PrintF("%-16s %8.1f %-3s %8.1f %-3s %8.2f\n", titles.at(i), few[i], unit, many[i], unit,
                   many[i] / few[i]);
    }
  }
}

// The milliseconds of one call, as the mean of enough calls to take in the rare expensive ones.
std::vector<double> MeanMs(const std::vector<std::function<bool()>>& calls) {
  constexpr int kCalls = 1000;
  std::vector<std::function<void()>> batches;
  batches.reserve(calls.size());
  for (const auto& call : calls) {
    batches.emplace_back([&] {
      for (int i = 0; i < kCalls; ++i) Require(call(), "a call");
    });
  }
  std::vector<double> ms = MedianMs(batches, 5);
  for (double& batch : ms) batch /= kCalls;
  return ms;
}

void Buffers(const std::string& device) {
  const ServerProcess server(device);
  const Client& client = server.client;
  const TensorDict thousand = Rollouts(1000, /*lazy=*/false);
  const TensorDict eight = Rollouts(8, /*lazy=*/false);
  for (int i = 0; i < 1200; ++i) {
    Require(client.Append("small", thousand, {.max_rows = 10'000}).ok() &&
                client.Append("large", thousand, {.max_rows = 1'000'000}).ok(),
            "append");
  }
  const std::vector<double> ms = MeanMs({[&] { return client.Append("small", eight).ok(); },
                                         [&] { return client.Append("large", eight).ok(); },
                                         [&] { return client["small"].Sample(256).ok(); },
                                         [&] { return client["large"].Sample(256).ok(); }});
  absl::PrintF("\n%-16s %12s %12s %8s\n", "full buffer", "10,000 rows", "1,000,000", "ratio");
  absl::PrintF("%-16s %9.3f ms %9.3f ms %8.2f\n", "append 8", ms[0], ms[1], ms[1] / ms[0]);
  absl::PrintF("%-16s %9.3f ms %9.3f ms %8.2f\n", "sample 256", ms[2], ms[3], ms[3] / ms[2]);
}

void Waiters(const std::string& device) {
  constexpr int64_t kWaiters = 1000;
  const ServerProcess idle(device);
  const ServerProcess busy(device);
  const TensorDict eight = Rollouts(8, /*lazy=*/false);
  // Half wait on the very name that is being written, so each write looks at their conditions.
  const Client waiting = Client::Connect(busy.process.address()).value();
  std::vector<std::jthread> waiters;
  waiters.reserve(kWaiters);
  for (int64_t i = 0; i < kWaiters; ++i) {
    waiters.emplace_back([&, i](const std::stop_token& stop) {
      waiting
          .Wait(i % 2 == 0 ? "td" : absl::StrCat("absent", i),
                {.min_rows = 100, .call = {.stop_token = stop}})
          .IgnoreError();
    });
  }
  while (busy.client.GetStatus().value().waiter_count < kWaiters) std::this_thread::yield();
  const std::vector<double> ms =
      MeanMs({[&] { return idle.client.Put("td", eight).ok(); },
              [&] { return busy.client.Put("td", eight).ok(); },
              [&] { return idle.client["td"].GetTensor("reward").ok(); },
              [&] { return busy.client["td"].GetTensor("reward").ok(); }});
  absl::PrintF("\n%-16s %12s %12s %8s\n", "waiters", "none", "1,000", "ratio");
  absl::PrintF("%-16s %9.3f ms %9.3f ms %8.2f\n", "tiny put", ms[0], ms[1], ms[1] / ms[0]);
  absl::PrintF("%-16s %9.3f ms %9.3f ms %8.2f\n", "tiny get", ms[2], ms[3], ms[3] / ms[2]);
}

void Large(const std::string& device) {
  constexpr int64_t kBytes = 3072 * kMiB;
  const auto sum = [](const at::Tensor& bytes) {
    return bytes.view(at::kLong).sum().item<int64_t>();
  };
  const ServerProcess server(device);
  const int64_t server_idle = MemoryOfProcess(server.process.pid(), "VmRSS");
  const int64_t client_idle = MemoryOfProcess(getpid(), "VmRSS");
  ResetPeakMemory();
  at::Tensor bytes = RandomBytes(kBytes);
  const int64_t expected = sum(bytes);
  Require(server.client.Put("td", TensorDict::FromEntries({{"x", bytes}}).value()).ok(), "put");
  bytes.reset();
  Require(sum(server.client["td"].GetTensor("x").value()) == expected, "the bytes come back");
  absl::PrintF("\nOne tensor of 3072 MiB, in and out: peak memory over the idle process\n");
  absl::PrintF("%-16s %8.0f MiB\n", "client",
               InMiB(MemoryOfProcess(getpid(), "VmHWM") - client_idle));
  absl::PrintF("%-16s %8.0f MiB\n", "server",
               InMiB(MemoryOfProcess(server.process.pid(), "VmHWM") - server_idle));
}

int Main(int argc, char** argv) {
  const std::map<std::string, void (*)(const std::string&)> benchmarks = {{"transfer", Transfer},
                                                                          {"ragged", Ragged},
                                                                          {"buffers", Buffers},
                                                                          {"waiters", Waiters},
                                                                          {"large", Large}};
  std::vector<std::string> chosen = {"transfer", "ragged", "buffers", "waiters"};
  std::string device = "cpu";
  bool serve = false;
  CLI::App app("Measures tdserve on loopback.", "./run bench");
  app.add_option("BENCHMARK", chosen, "Which to run")
      ->check(CLI::IsMember(benchmarks))
      ->capture_default_str();
  app.add_option("--device", device, "The server's device")->capture_default_str();
  app.add_flag(std::string(RawSocket::kServeFlag), serve)->group("");
  CLI11_PARSE(app, argc, argv);
  if (serve) {
    RawSocket::Serve();
    return EXIT_SUCCESS;
  }
  at::manual_seed(0);
  for (const std::string& name : chosen) benchmarks.at(name)(device);
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace tdserve::bench

int main(int argc, char** argv) {
  try {
    return tdserve::bench::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
