// What a queue's calls cost as it grows, and how soon a waiting taker wakes.

#include <algorithm>
#include <array>
#include <future>
#include <numeric>

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <absl/time/clock.h>

#include "tests/benchmarks/harness.h"

namespace tdserve::bench {
namespace {

constexpr int64_t kGroupSize = 8;

// Each has `tokens` tokens. The rows of a group lie far apart, as when many actors write at once.
TensorDict KeyedRows(int64_t first, int64_t count, int64_t tokens) {
  const at::Tensor uid = at::arange(first, first + count, at::kLong);
  const at::Tensor prompt = at::arange(count, at::kLong).remainder(count / kGroupSize).add(first);
  return TensorDict::FromEntries({{"uid", uid},
                                  {"prompt", prompt},
                                  {"policy", uid.div(50'000, "floor")},
                                  {"tokens", at::zeros({count, tokens}, at::kInt)}},
                                 {count})
      .value();
}

RemoteQueue Filled(const Client& client, int64_t rows, int64_t tokens) {
  RemoteQueue queue = client.OpenQueue(absl::StrCat(rows, "x", tokens), {.key = "uid"}).value();
  for (int64_t first = 0; first < rows; first += 1000)
    Require(queue.Append(KeyedRows(first, 1000, tokens)).ok(), "append");
  return queue;
}

// Each take is acknowledged, and made up for by an append that is not timed.
void TakingGroups(const Client& client) {
  constexpr int64_t kRows = 8 * kGroupSize;
  const std::array queues = {Filled(client, 1'000'000, 16), Filled(client, 10'000, 16)};
  const WorkQuery query{.select = {{"tokens"}},
                        .where = Col("policy") >= 0,
                        .group_by = "prompt",
                        .group_size = kGroupSize};
  std::array<std::vector<double>, 2> ms;
  for (int64_t turn = 0; turn < 280; ++turn) {
    const RemoteQueue& queue = queues.at(turn % 2);
    const absl::Time start = absl::Now();
    const RemoteWork work = queue.Take(8, query).value();
    Require(work.Ack().ok(), "ack");
    ms.at(turn % 2).push_back(absl::ToDoubleMilliseconds(absl::Now() - start));
    Require(work.Stat().value().batch_size[0] == kRows, "whole groups");
    Require(queue.Append(KeyedRows(1'000'000 + (turn * kRows), kRows, 16)).ok(), "append");
  }
  Report({"Take and ack 8 groups of 1,000,000 waiting rows", Median(ms[0]), "of 10,000",
          Median(ms[1]), 1.5});
}

void LateColumn(const Client& client) {
  const std::array queues = {Filled(client, 1000, 65'536), Filled(client, 1000, 16)};
  std::vector<int64_t> uids(256);
  std::iota(uids.begin(), uids.end(), 0);
  const TensorDict reward = TensorDict::FromEntries({{"reward", at::zeros({256})}}, {256}).value();
  const std::vector<Figure> ms = MeanMs({[&] { return queues[0].Update(uids, reward).ok(); },
                                         [&] { return queues[1].Update(uids, reward).ok(); }},
                                        100);
  Report({"Add a reward to 256 rows of 256 KiB", ms[0], "to rows of 64 bytes", ms[1], 1.3});
}

// From the start of the append to the return of the take. The tiny call follows the same pause,
// because a thread that has slept is slower to start.
void Waking(const ServerProcess& server) {
  const Client taker = Client::Connect(server.process.address()).value();
  const RemoteQueue filled = server.client.OpenQueue("waking", {.key = "uid"}).value();
  const RemoteQueue drained = taker.OpenQueue("waking").value();
  const TensorDict row = TensorDict::FromEntries({{"uid", at::zeros({1}, at::kLong)}}, {1}).value();
  const RemoteTensorDict tiny = server.client.Put("tiny", row).value();
  std::vector<double> wakes;
  std::vector<double> calls;
  for (int turn = 0; turn < 500; ++turn) {
    std::future<absl::Time> woken = std::async(std::launch::async, [&] {
      const RemoteWork work = drained.Take(1).value();
      const absl::Time now = absl::Now();
      Require(work.Ack().ok(), "ack");
      return now;
    });
    while (filled.Counts().value().consumers[0].waiting_takers == 0) {
    }
    absl::SleepFor(absl::Milliseconds(1));
    absl::Time start = absl::Now();
    Require(tiny.GetTensor("uid").ok(), "get");
    calls.push_back(absl::ToDoubleMilliseconds(absl::Now() - start));
    absl::SleepFor(absl::Milliseconds(1));
    start = absl::Now();
    Require(filled.Append(row).ok(), "append");
    wakes.push_back(absl::ToDoubleMilliseconds(woken.get() - start));
  }
  Report({"From the start of an append until a waiting taker has the row", Median(wakes),
          "a tiny get", Median(calls), 2});
}

}  // namespace

void Queues(const std::string& device) {
  const ServerProcess server(device);
  Waking(server);
  LateColumn(server.client);
  TakingGroups(server.client);
}

}  // namespace tdserve::bench
