#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>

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
