// How costs grow with the data.

#include <array>
#include <numeric>
#include <random>

#include <absl/time/clock.h>

#include "tests/benchmarks/harness.h"

namespace tdserve::bench {
namespace {

// Linear, with a factor of two for outgrowing the caches.
constexpr double kLinear = 2;

// The milliseconds of put, fetch, padded get and group_by, and then the MiB that the server grew
// by.
std::vector<Figure> MeasureRagged(const std::string& device, int64_t rows, bool lazy) {
  const ServerProcess server(device);
  const int64_t idle = MemoryOfProcess(server.process.pid(), "VmRSS");
  TensorDict td = Rollouts(rows);
  if (lazy) {
    TensorDict stack = TensorDict::LazyStack(std::vector<TensorDict>(rows)).value();
    Require(stack.Update(td).ok(), "making a lazy stack");
    td = stack;
  }
  const RemoteTensorDict remote = server.client["td"];
  std::vector<Figure> figures = MedianMs(
      {[&] { Require(server.client.Put("td", td).ok(), "put"); },
       [&] { Require(remote.Fetch().ok(), "fetch"); },
       [&] { Require(remote.GetPadded("tokens").ok(), "padded get"); },
       [&] { Require(std::ssize(remote.GroupBy("uid").value().groups) == rows / 8, "group_by"); }},
      7);
  Require(remote.GetPadded("tokens").value().equal(td.GetPadded("tokens").value()),
          "the tokens come back");
  figures.emplace_back(static_cast<double>(MemoryOfProcess(server.process.pid(), "VmHWM") - idle) /
                       kMiB);
  return figures;
}

// The three operations on a new name with this many keys, a hundred to a group.
std::vector<std::function<bool()>> KeyOperations(const Client& client, int64_t count,
                                                 int64_t bytes_each) {
  TensorDict td;
  std::vector<NestedKey> half;
  const at::Tensor tensor = RandomBytes(bytes_each);
  for (int64_t i = 0; i < count; ++i) {
    const NestedKey key = absl::StrCat("group", i / 100, ".leaf", i % 100);
    Require(td.Set(key, tensor).ok(), "set");
    if (i % 2 == 0) half.push_back(key);
  }
  const RemoteTensorDict remote = client.Put(absl::StrCat(count, "x", bytes_each), td).value();
  return {[=] { return std::ssize(remote.Keys().List().value()) == count; },
          [=] { return remote.SplitKeys({KeySet::Keys(half)}).value().size() == 2; },
          [=] { return remote.UnflattenKeys().ok(); }};
}

// The mean milliseconds that writing `values` to random rows takes in each name. There are enough
// writes to pay for the rewriting of blocks that they cause.
std::array<Figure, 2> MeanRowWriteMs(const std::array<RemoteTensorDict, 2>& names,
                                     const TensorDict& values, bool pinned) {
  constexpr int kWrites = 3000;
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed)
  const std::array sizes = {names[0].Stat()->batch_size[0], names[1].Stat()->batch_size[0]};
  constexpr int kRounds = 10;
  std::array ms = {std::vector<double>(kRounds), std::vector<double>(kRounds)};
  for (int turn = 0; turn < 2 * kWrites; ++turn) {
    const RemoteTensorDict& name = names.at(turn % 2);
    std::vector<int64_t> rows(values.batch_size()[0]);
    for (int64_t& row : rows) row = static_cast<int64_t>(random() % sizes.at(turn % 2));
    const RemoteTensorDict snapshot = pinned ? name.Snapshot().value() : name;
    const absl::Time start = absl::Now();
    Require(name.SetRows(RowIndex::Rows(rows), values).ok(), "writing rows");
    ms.at(turn % 2)[turn * kRounds / (2 * kWrites)] +=
        absl::ToDoubleMilliseconds(absl::Now() - start) / kWrites;
  }
  const auto mean = [](const std::vector<double>& parts) {
    return Figure(std::reduce(parts.begin(), parts.end()), Median(parts).spread);
  };
  return {mean(ms[0]), mean(ms[1])};
}

}  // namespace

void RowWrites(const std::string& device) {
  const ServerProcess server(device);
  const auto rows = [](std::string_view kind, int64_t count) {
    Value entry = Rollouts(count).Get(kind == "strings" ? "uid" : "tokens").value();
    if (kind == "dense") entry = RandomBytes(count * 512).view({count, 512});
    return TensorDict::FromEntries({{"x", entry}}, {count}).value();
  };
  for (const std::string_view kind : {"dense", "jagged", "strings"}) {
    for (const bool pinned : {false, true}) {
      const std::array names = {server.client.Put("large", rows(kind, 1'000'000)).value(),
                                server.client.Put("small", rows(kind, 100'000)).value()};
      const auto [large, small] = MeanRowWriteMs(names, rows(kind, 48), pinned);
      Report({absl::StrCat("Write 48 random rows of 1,000,000: ", kind,
                           pinned ? ", with a snapshot open" : ""),
              large, "of 100,000", small, 1.5});
    }
  }
}

void Ragged(const std::string& device) {
  const std::array titles = {"put", "fetch", "padded get", "group_by", "server's peak memory"};
  for (const bool lazy : {false, true}) {
    const std::vector<Figure> few = MeasureRagged(device, 10'000, lazy);
    const std::vector<Figure> many = MeasureRagged(device, 100'000, lazy);
    for (size_t i = 0; i < titles.size(); ++i) {
      Report(
          {absl::StrCat(lazy ? "Lazy stack" : "Jagged entry", " of 100,000 rows: ", titles.at(i)),
           many[i],
           "10 × 10,000 rows",
           {10 * few[i], few[i].spread},
           kLinear,
           i + 1 < titles.size() ? "ms" : "MiB"});
    }
  }
}

void Keys(const std::string& device) {
  const ServerProcess server(device);
  const auto small = KeyOperations(server.client, 1000, 8);
  const auto heavy = KeyOperations(server.client, 1000, kMiB / 2);
  const auto many = KeyOperations(server.client, 100'000, 8);
  const std::array titles = {"keys", "split_keys", "unflatten_keys"};
  for (size_t i = 0; i < titles.size(); ++i) {
    const std::vector<Figure> ms = MeanMs({small[i], heavy[i]}, 20);
    Report({absl::StrCat(titles.at(i), ", 1,000 leaves of 512 KiB"), ms[1], "leaves of 8 bytes",
            ms[0], 1.3});
    const auto hundred_small = [&] {
      for (int call = 0; call < 100; ++call) Require(small[i](), "a call");
    };
    const std::vector<Figure> scaled =
        MedianMs({[&] { Require(many[i](), "a call"); }, hundred_small}, 7);
    Report({absl::StrCat(titles.at(i), ", 100,000 leaves"), scaled[0], "100 × 1,000 leaves",
            scaled[1], kLinear});
  }
}

void Buffers(const std::string& device) {
  const ServerProcess server(device);
  const Client& client = server.client;
  const TensorDict thousand = Rollouts(1000);
  const TensorDict eight = Rollouts(8);
  for (int i = 0; i < 1200; ++i) {
    Require(client.Append("small", thousand, {.max_rows = 10'000}).ok() &&
                client.Append("large", thousand, {.max_rows = 1'000'000}).ok(),
            "append");
  }
  const std::vector<Figure> ms =
      MeanMs({[&] { return client.Append("large", eight).value().row_count == 1'000'000; },
              [&] { return client.Append("small", eight).value().row_count == 10'000; },
              [&] { return client["large"].Sample(256).ok(); },
              [&] { return client["small"].Sample(256).ok(); }},
             400);
  Report({"Append 8 rows to 1,000,000", ms[0], "to 10,000", ms[1], 1.3});
  Report({"Sample 256 rows of 1,000,000", ms[2], "of 10,000", ms[3]});
}

}  // namespace tdserve::bench
