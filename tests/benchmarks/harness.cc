#include "tests/benchmarks/harness.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>

#include <ATen/ops/randint.h>
#include <absl/strings/str_format.h>

#include "core/memory/memory.h"

namespace tdserve::bench {

void Require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("failed: " + what);
}

Figure Median(std::vector<double> samples) {
  std::ranges::sort(samples);
  const size_t last = samples.size() - 1;
  const double median = samples[samples.size() / 2];
  return {median, (samples[last - (last / 4)] - samples[last / 4]) / 2 / median};
}

std::vector<Figure> MedianMs(const std::vector<std::function<void()>>& contenders, int rounds) {
  std::vector<std::vector<double>> times(contenders.size());
  for (int round = 0; round <= rounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      const auto start = std::chrono::steady_clock::now();
      contenders[i]();
      const std::chrono::duration<double, std::milli> elapsed =
          std::chrono::steady_clock::now() - start;
      if (round > 0) times[i].push_back(elapsed.count());
    }
  }
  std::vector<Figure> medians;
  std::ranges::transform(times, std::back_inserter(medians), Median);
  return medians;
}

std::vector<Figure> MeanMs(const std::vector<std::function<bool()>>& contenders, int calls) {
  std::vector<std::function<void()>> batches;
  batches.reserve(contenders.size());
  for (const auto& call : contenders) {
    batches.emplace_back([&] {
      for (int i = 0; i < calls; ++i) Require(call(), "a call");
    });
  }
  std::vector<Figure> ms = MedianMs(batches, 15);
  for (Figure& batch : ms) batch.value /= calls;
  return ms;
}

void Report(const Row& row) {
  const auto json = [](std::optional<double> number) {
    return number ? absl::StrCat(*number) : "null";
  };
  absl::PrintF(R"({"work": "%s", "ours": [%g, %s], "peer": "%s", "theirs": [%g, %s], )"
               R"("at_most": %s, "unit": "%s"})"
               "\n",
               row.work, row.ours.value, json(row.ours.spread), row.peer, row.theirs.value,
               json(row.theirs.spread), json(row.at_most), row.unit);
}

at::Tensor RandomBytes(int64_t size) {
  const at::Tensor words = Allocate({size / 8}, at::kLong, at::kCPU).value().random_();
  return words.view(at::kByte);
}

TensorDict Rollouts(int64_t rows) {
  const at::Tensor offsets = at::randint(1, 129, {rows + 1}, at::kLong);
  offsets[0].zero_();
  offsets.cumsum_(0);
  std::vector<NonTensorValue> uids;
  uids.reserve(rows);
  for (int64_t row = 0; row < rows; ++row) uids.emplace_back(absl::StrCat("uid", row % (rows / 8)));
  const at::Tensor tokens = at::randint(50'000, {offsets[rows].item<int64_t>()}, at::kLong);
  return TensorDict::FromEntries({{"tokens", JaggedTensor::Create(tokens, offsets).value()},
                                  {"uid", NonTensor::Stack(uids)},
                                  {"reward", at::randint(2, {rows}, at::kFloat)}},
                                 {rows})
      .value();
}

int64_t MemoryOfProcess(pid_t pid, const std::string& field) {
  std::ifstream status(absl::StrCat("/proc/", pid, "/status"));
  int64_t kib = 0;
  for (std::string word; status >> word && word != field + ":";) {
  }
  Require(static_cast<bool>(status >> kib), "reading " + field);
  return kib << 10;
}

void ResetPeakMemory() { std::ofstream("/proc/self/clear_refs") << "5"; }

// NOLINTBEGIN(concurrency-mt-unsafe): nothing sets variables.
std::string ServerHost() {
  const char* host = std::getenv("TDSERVE_BENCH_HOST");
  return host != nullptr ? host : "127.0.0.1";
}

std::string ThisProgram() { return std::filesystem::read_symlink("/proc/self/exe"); }

Listener::Listener(std::vector<std::string> command) {
  if (const char* network = std::getenv("TDSERVE_BENCH_NETWORK"))
    command.insert(command.begin(), {"nsenter", absl::StrCat("--net=", network)});
  // NOLINTEND(concurrency-mt-unsafe)
  std::array<int, 2> ends{};
  Require(pipe(ends.data()) == 0, "pipe");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const int error = posix_spawnp(&pid_, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string line;
  for (char byte = 0; read(ends[0], &byte, 1) == 1 && byte != '\n';) line += byte;
  close(ends[0]);
  Require(error == 0 && line.starts_with("listening on "), "starting " + command[0]);
  address_ = line.substr(line.rfind(' ') + 1);
}

Listener::~Listener() {
  kill(pid_, SIGTERM);
  waitpid(pid_, nullptr, 0);
}

ServerProcess::ServerProcess(const std::string& device)
    : process({std::filesystem::path(ThisProgram()).replace_filename("tdserve"), "--listen",
               ServerHost() + ":0", "--device", device, "--insecure"}),
      client(Client::Connect(process.address()).value()) {}

}  // namespace tdserve::bench
