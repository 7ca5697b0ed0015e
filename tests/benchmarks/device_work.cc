// The operations that run kernels, against the same work in PyTorch on the same device.
//
// In core both sides leave their result on the device. Through a server both bring it to the host.

#include <algorithm>
#include <cstring>

#include <ATen/ops/_jagged_to_padded_dense_forward.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include "core/memory/memory.h"
#include "tdserve/device.h"
#include "tests/benchmarks/harness.h"

namespace tdserve::bench {
namespace {

// Reading one element waits for all the work on an accelerator.
at::Tensor Awaited(const at::Tensor& tensor) {
  tensor.view({-1}).narrow(0, 0, 1).cpu();
  return tensor;
}

}  // namespace

void GroupBy(const std::string& device) {
  constexpr int64_t kRows = 1'000'000;
  const c10::Device local = OpenDevice(device).value();
  const ServerProcess server(device);
  for (const auto& [groups, label] : {std::pair(10, "10"), std::pair(100'000, "100,000")}) {
    const at::Tensor key = at::randint(groups, {kRows}, at::kLong).to(local);
    const at::Tensor data = at::rand({kRows, 14}).to(local);
    const TensorDict td = TensorDict::FromEntries({{"key", key}, {"data", data}}, {kRows}).value();
    const RemoteTensorDict remote = server.client.Put("td", td).value();
    // Reading the last group waits for an accelerator.
    const auto last_of = [](const auto& grouped) {
      return grouped.groups[grouped.groups.size() - 1].GetTensor("data").value().cpu();
    };
    const auto in_core = [&] { return last_of(td.GroupBy("key").value()); };
    const auto served = [&] { return last_of(remote.GroupBy("key").value()); };
    const auto in_torch = [&] {
      const at::Tensor counts =
          std::get<2>(at::_unique2(key, true, false, /*return_counts=*/true)).cpu();
      const at::Tensor order = key.argsort(/*stable=*/true, 0, /*descending=*/false);
      const std::vector<at::Tensor> keys =
          key.index_select(0, order).split_with_sizes(HostValues(counts));
      return data.index_select(0, order).split_with_sizes(HostValues(counts)).back().cpu();
    };
    const at::Tensor rows = at::zeros({kRows, 16}, data.options());  // As many bytes.
    const at::Tensor copied = rows.clone();
    const auto copy = [&] {
      if (local.is_cpu()) {
        std::memcpy(copied.mutable_data_ptr(), rows.const_data_ptr(), rows.nbytes());
      } else {
        Awaited(copied.copy_(rows));
      }
    };
    const std::vector<Figure> ms = MedianMs({in_core, served, in_torch, copy}, 11);
    Require(in_core().equal(in_torch()) && served().equal(in_torch()), "the groups agree");
    const std::string work = absl::StrCat(", 1,000,000 rows, ", label, " groups");
    Report({"group_by in core" + work, ms[0], "PyTorch", ms[2], 1.0 / 4});
    if (groups == 10)
      Report({"group_by in core" + work, ms[0], "one copy of the rows", ms[3], 1.5});
    Report({"group_by by a server" + work, ms[1], "PyTorch", ms[2]});
  }
}

void Sampling(const std::string& device) {
  constexpr int64_t kRows = 200'000;
  constexpr int64_t kBatch = 256;
  constexpr int64_t kAppends = 200;
  const c10::Device local = OpenDevice(device).value();
  const ServerProcess server(device);
  std::vector<std::pair<NestedKey, Value>> entries;
  std::vector<at::Tensor> columns;
  for (const int64_t width : {64, 64, 8, 1, 1}) {
    columns.push_back(at::rand({kRows, width}).to(local));
    entries.emplace_back(absl::StrCat("leaf", columns.size()), columns.back());
  }
  const TensorDict td = TensorDict::FromEntries(entries, {kRows}).value();
  Require(server.client.Put("put", td).ok(), "put");
  for (int64_t first = 0; first < kRows; first += kRows / kAppends) {
    const TensorDict rows = td.Index(Slice{first, first + (kRows / kAppends)}).value();
    Require(server.client.Append("appended", rows).ok(), "append");
  }
  const auto served = [&](const char* name) {
    return [&, name] { return server.client[name].Sample(kBatch).ok(); };
  };
  const auto in_torch = [&] {
    const at::Tensor rows = at::randint(kRows, {kBatch}, at::kLong).to(local);
    return std::ranges::all_of(columns, [&](const at::Tensor& column) {
      return column.index_select(0, rows).cpu().size(0) == kBatch;
    });
  };
  const std::vector<Figure> ms = MeanMs({served("put"), served("appended"), in_torch}, 40);
  for (const char* name : {"put", "appended"}) {
    const auto sampled = server.client[name].Sample(kBatch, {.with_ids = true}).value();
    Require(sampled.rows.GetTensor("leaf1").value().equal(
                columns[0].index_select(0, HostTensor(sampled.ids).to(local)).cpu()),
            "the rows agree");
  }
  Report({"Sample 256 of 200,000 rows by a server, after one put", ms[0], "PyTorch", ms[2]});
  Report({"Sample 256 of 200,000 rows by a server, after 200 appends", ms[1], "PyTorch", ms[2]});
}

void PaddedGet(const std::string& device) {
  const c10::Device local = OpenDevice(device).value();
  const ServerProcess server(device);
  const TensorDict td = Rollouts(100'000).To(local).value();
  const RemoteTensorDict remote = server.client.Put("td", td).value();
  const JaggedTensor tokens = td.GetJagged("tokens").value();
  const at::Tensor offsets = tokens.offsets().to(local);
  const at::Tensor lengths = offsets.diff();
  const auto longest = lengths.max().item<int64_t>();

  // Which of PyTorch's two ways is faster depends on the device.
  const auto by_kernel = [&] {
    return Awaited(at::_jagged_to_padded_dense_forward(tokens.values(), {offsets}, {longest}));
  };
  const auto by_mask = [&] {
    const at::Tensor mask = at::arange(longest, lengths.options()).lt(lengths.unsqueeze(1));
    return Awaited(
        at::zeros(mask.sizes(), tokens.values().options()).masked_scatter_(mask, tokens.values()));
  };
  const auto in_core = [&] { return Awaited(td.GetPadded("tokens").value()); };
  const auto served = [&] { return remote.GetPadded("tokens").value(); };
  const std::vector<Figure> ms = MedianMs(
      {in_core, by_kernel, by_mask, served, [&] { by_kernel().cpu(); }, [&] { by_mask().cpu(); }},
      7);
  const at::Tensor expected = by_mask().cpu();
  Require(in_core().cpu().equal(expected) && by_kernel().cpu().equal(expected) &&
              served().equal(expected),
          "the padded rows agree");
  Report({"Padded get in core, 100,000 rows", ms[0], "PyTorch", std::min(ms[1], ms[2])});
  Report({"Padded get by a server, 100,000 rows", ms[3], "PyTorch", std::min(ms[4], ms[5])});
}

}  // namespace tdserve::bench
