// A replay buffer: actor processes append transitions to a bounded name while a learner samples
// batches and writes their priorities back.
//
//   tdserve_replay HOST:PORT

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <tdserve/client.h>

namespace {

using tdserve::TensorDict;

constexpr int kActors = 3;
constexpr int kStepsPerActor = 200;
constexpr int64_t kEnvironments = 8;
constexpr int64_t kCapacity = 2000;
constexpr int64_t kBatchSize = 64;
constexpr int kUpdates = 200;

// The reward is the sum of the observation, which the learner has to find out.
void Act(const tdserve::Client& client) {
  for (int step = 0; step < kStepsPerActor; ++step) {
    const at::Tensor obs = at::randn({kEnvironments, 4});
    const auto transitions = TensorDict::FromEntries(
        {{"obs", obs}, {{"next", "reward"}, obs.sum(1)}, {"priority", at::ones({kEnvironments})}},
        {kEnvironments});
    client.Append("replay", transitions.value(), {.max_rows = kCapacity}).value();
  }
}

void Learn(const tdserve::Client& client) {
  client.Wait("replay", {.min_rows = kBatchSize, .timeout = absl::Minutes(1)}).value();
  const tdserve::RemoteTensorDict replay = client["replay"];
  const at::Tensor weights = at::zeros({4});
  for (int update = 0; update < kUpdates; ++update) {
    const auto [batch, ids] = replay.Sample(kBatchSize, {.with_ids = true}).value();
    const at::Tensor obs = batch.GetTensor("obs").value();
    const at::Tensor error = batch.GetTensor({"next", "reward"}).value().sub(obs.mv(weights));
    weights.add_(obs.t().mv(error), 0.1 / kBatchSize);
    // Ids stay right while the actors push old rows out; those that are gone are skipped.
    replay.UpdateRows(ids, TensorDict::FromEntries({{"priority", error.abs()}}).value()).value();
  }
  std::cout << "learned a mean weight of " << weights.mean().round(/*decimals=*/2).item<float>()
            << '\n';
}

// Forks before anything has used gRPC, which does not survive a fork.
int Run(const std::string& address) {
  for (int actor = 0; actor < kActors; ++actor) {
    if (fork() != 0) continue;
    Act(tdserve::Client::Connect(address).value());
    return EXIT_SUCCESS;
  }
  const tdserve::Client client = tdserve::Client::Connect(address).value();
  Learn(client);
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) return EXIT_FAILURE;
  }
  const tdserve::TensorDictInfo info = client["replay"].Stat().value();
  std::cout << "the buffer holds " << info.batch_size[0] << " rows, from id "
            << info.first_row_id.value_or(0) << '\n';
  return EXIT_SUCCESS;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return Run(argc > 1 ? argv[1] : "localhost:7340");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
