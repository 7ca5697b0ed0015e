// Puts a batch of rollouts on a server and runs the five operations on it where it lies.
//
//   tdserve_demo HOST:PORT

#include <cstdlib>
#include <iostream>

#include <ATen/Context.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <tdserve/client.h>

namespace {

using tdserve::KeySet;
using tdserve::RemoteTensorDict;

constexpr int64_t kRollouts = 256;
constexpr int64_t kPrompts = 4;

// Four prompts' worth of rollouts, with flat keys as an actor might log them.
tdserve::TensorDict MakeRollouts() {
  at::manual_seed(0);
  std::vector<tdserve::NonTensorValue> uids;
  std::vector<at::Tensor> tokens;
  for (int64_t i = 0; i < kRollouts; ++i) {
    uids.emplace_back(absl::StrCat("prompt-", i % kPrompts));
    tokens.push_back(at::randint(50'000, {5 + (i % 23)}, at::kLong));
  }
  return tdserve::TensorDict::FromEntries(
             {{"uid", tdserve::NonTensor::Stack(uids)},
              {"tokens", tdserve::JaggedTensor::FromRows(tokens).value()},
              {"obs.pixels", at::randint(256, {kRollouts, 3, 84, 84}, at::kByte)},
              {"obs.state", at::rand({kRollouts, 17})},
              {"next.reward", at::rand({kRollouts})}},
             {kRollouts})
      .value();
}

std::string LeafKeys(const RemoteTensorDict& td) {
  const tdserve::KeysOptions leaves{
      .include_nested = true, .leaves_only = true, .is_leaf = tdserve::IsLeafNonTensor};
  return absl::StrJoin(
      td.Keys(leaves).List().value(), " ",
      [](std::string* out, const tdserve::NestedKey& key) { *out += key.Join("/"); });
}

// Runs `call`, prints the bytes that it moved, and returns its value.
template <typename Call>
auto Step(const tdserve::Client& client, std::string_view title, const Call& call) {
  const tdserve::Traffic before = client.traffic();
  auto result = call().value();
  const tdserve::Traffic after = client.traffic();
  absl::PrintF("\n%-48s %8d bytes sent, %5d received\n", title,
               after.sent_bytes - before.sent_bytes, after.received_bytes - before.received_bytes);
  return result;
}

void RunDemo(const tdserve::Client& client) {
  const auto rollouts =
      Step(client, "put(256 rollouts)", [&] { return client.Put("rollouts", MakeRollouts()); });
  absl::PrintF("  stored on %s\n", rollouts.Stat().value().device);

  const auto keys = Step(client, "keys()", [&] { return rollouts.Keys().List(); });
  absl::PrintF("  %s\n", absl::StrJoin(keys, " "));

  const auto nested = Step(client, "unflatten_keys()", [&] { return rollouts.UnflattenKeys(); });
  absl::PrintF("  %s\n", LeafKeys(nested));

  const auto parts = Step(client, "split_keys([\"obs\"])",
                          [&] { return nested.SplitKeys({KeySet::Keys({"obs"})}); });
  absl::PrintF("  part: %s\n  rest: %s\n", LeafKeys(parts[0]), LeafKeys(parts[1]));

  const auto grouped = Step(client, "group_by(\"uid\")", [&] { return parts[1].GroupBy("uid"); });
  const auto& offsets = grouped.groups.offsets();
  for (int64_t i = 0; i < kPrompts; ++i) {
    absl::PrintF("  %s: %d rollouts\n", grouped.values.get<tdserve::NonTensor>()[i].ToString(),
                 offsets[i + 1] - offsets[i]);
  }

  const RemoteTensorDict group = grouped.groups[0];
  const auto reward = Step(client, R"(groups[0].get(("next", "reward")))",
                           [&] { return group.GetTensor({"next", "reward"}); });
  absl::PrintF("  shape [%d], mean %.3f\n", reward.size(0), reward.mean().item<double>());

  const auto padded = Step(client, "groups[0].get(\"tokens\", as_padded_tensor=True)",
                           [&] { return group.GetPadded("tokens"); });
  absl::PrintF("  shape [%d, %d]\n", padded.size(0), padded.size(1));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    RunDemo(tdserve::Client::Connect(argc > 1 ? argv[1] : "localhost:7340").value());
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
