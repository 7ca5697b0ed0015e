#pragma once

#include <cstdint>
#include <optional>

#include "tdserve/call_options.h"
#include "tdserve/tensor_dict.h"

// Reading the weights that Python's client.publish has stored; see docs/weights.md.

namespace tdserve {

// One of the versions that a name keeps, from Client::Versions.
struct WeightsVersion {
  uint64_t version = 0;
  absl::Time published;      // By the publisher's clock.
  int64_t key_count = 0;     // The entries of the state dict.
  int64_t tensor_bytes = 0;  // The size of its tensors, with tied ones once.
};

// For Client::Load. By default it reads the newest version, and waits if there is none yet.
struct LoadOptions {
  // Waits for a version above this one.
  uint64_t newer_than = 0;
  // Reads this version instead, and never waits.
  std::optional<uint64_t> version;
  // The wait ends with DEADLINE_EXCEEDED after this long.
  absl::Duration timeout = absl::InfiniteDuration();
  DownloadOptions download;
};

// The result of Client::Load.
struct LoadedWeights {
  uint64_t version = 0;
  // Whole tensors, however they were sharded. Nested keys are joined with ".", and tied tensors
  // share their storage.
  TensorDict state_dict;
};

}  // namespace tdserve
