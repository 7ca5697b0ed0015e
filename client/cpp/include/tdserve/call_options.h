#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>

#include <absl/time/time.h>
#include <c10/core/Device.h>

namespace tdserve {

// What every remote call takes.
struct CallOptions {
  // The call fails with DEADLINE_EXCEEDED at this time.
  absl::Time deadline = absl::InfiniteFuture();
  // It also does if it makes no progress for this long.
  absl::Duration idle_timeout = absl::Minutes(2);
  // It fails with CANCELLED once a stop is requested.
  std::stop_token stop_token;
  // Called, in the calling thread, after each chunk of an upload or a download.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> on_progress;
};

struct DownloadOptions {
  // Where the tensors are put.
  c10::Device device = c10::kCPU;
  CallOptions call;
};

struct WriteOptions {
  // If set, the write fails with kVersionConflict unless the name has this version.
  std::optional<uint64_t> expected_version;
  CallOptions call;
};

struct SaveOptions {
  // As in WriteOptions; 0 means that the name must not exist.
  std::optional<uint64_t> expected_version;
  // The name is removed after this long.
  absl::Duration ttl = absl::InfiniteDuration();
  CallOptions call;
};

struct AppendOptions {
  // The oldest rows past this many are dropped, now and in later appends.
  std::optional<int64_t> max_rows;
  // As in SaveOptions.
  std::optional<uint64_t> expected_version;
  CallOptions call;
};

struct WaitOptions {
  // The name must exist, with a version greater than this and at least this many rows.
  uint64_t newer_than = 0;
  int64_t min_rows = 0;
  // After this long the call fails with DEADLINE_EXCEEDED. `call.idle_timeout` does not apply.
  absl::Duration timeout = absl::InfiniteDuration();
  CallOptions call;
};

struct TakeOptions {
  // As in WaitOptions. Prefer it to `call.deadline`, which could pass after the rows are taken.
  absl::Duration timeout = absl::InfiniteDuration();
  // Puts the rows under this name. Otherwise they are a result, and are lost if this process dies.
  std::optional<std::string> save_as;
  CallOptions call;
};

struct SampleOptions {
  bool replacement = true;
  // The same seed draws the same positions from the same number of rows, on every device.
  std::optional<uint64_t> seed;
  // Fills Sampled::ids. A view that picks rows has none.
  bool with_ids = false;
  DownloadOptions download;
};

enum class Placement : uint8_t { kDevice, kHost };

struct PutOptions {
  // As in SaveOptions.
  std::optional<uint64_t> expected_version;
  absl::Duration ttl = absl::InfiniteDuration();
  // Whether the tensors are kept on the server's device or in its host memory.
  Placement placement = Placement::kDevice;
  CallOptions call;
};

}  // namespace tdserve
