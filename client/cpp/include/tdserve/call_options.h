#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>

#include <absl/time/time.h>
#include <c10/core/Device.h>

namespace tdserve {

// Limits the time of one remote call, cancels it, or reports its progress. Every method that calls
// a server takes these options, directly or as a field of its own options.
//
//   auto td = remote.Fetch({.call = {.deadline = absl::Now() + absl::Seconds(30)}});
//
// A write that ends with DEADLINE_EXCEEDED or CANCELLED because of them was applied either once or
// not at all; the client cannot tell which. An Async call that is stopped can; see Future.
struct CallOptions {
  // The call fails with DEADLINE_EXCEEDED if it has not finished by this time, retries included.
  absl::Time deadline = absl::InfiniteFuture();
  // The call also fails with DEADLINE_EXCEEDED if it waits this long to send or receive one
  // message. Time for which the server holds a call back on purpose does not count.
  absl::Duration idle_timeout = absl::Minutes(2);
  // The call fails with CANCELLED once a stop is requested, which any thread may do.
  std::stop_token stop_token;
  // Called after each chunk of an upload or a download, in the calling thread unless the call is
  // Async. If the call is retried, `done_bytes` starts again from the beginning.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> on_progress;
};

// For calls that download tensors.
struct DownloadOptions {
  // The device of this process on which the downloaded tensors are put.
  c10::Device device = c10::kCPU;
  CallOptions call;
};

// For calls that change or delete an existing name.
struct WriteOptions {
  // If set, the write fails with kVersionConflict unless the name has exactly this version. Use it
  // to make sure that nobody else has written since that version was read.
  std::optional<uint64_t> expected_version;
  CallOptions call;
};

// For RemoteTensorDict::SaveAs.
struct SaveOptions {
  // If set, the write fails with kVersionConflict unless the name that it writes to has exactly
  // this version. 0 means that the name must not exist yet.
  std::optional<uint64_t> expected_version;
  // The server removes the name this long after the write. It must be positive.
  absl::Duration ttl = absl::InfiniteDuration();
  CallOptions call;
  // If false, the name is left out of the write-ahead log and of checkpoints until it is replaced,
  // so it ends with the server.
  bool durable = true;
};

// For Client::Append.
struct AppendOptions {
  // If set, the name keeps only its newest `max_rows` rows. The bound also applies to later
  // appends, until one gives another bound or the name is replaced. At least 1.
  std::optional<int64_t> max_rows;
  // As in SaveOptions.
  std::optional<uint64_t> expected_version;
  CallOptions call;
  // If true, a NonTensor::Shared value stays one value for as long as all rows have it. If false,
  // the entry is a stack from the first rows on.
  bool keep_shared = false;
};

// For Client::Wait, which returns once the name exists and meets both conditions.
struct WaitOptions {
  // The name's version must be greater than this. Every version is greater than 0.
  uint64_t newer_than = 0;
  // The name must have at least this many rows.
  int64_t min_rows = 0;
  // The server ends the wait with DEADLINE_EXCEEDED after this long. It must not be negative.
  absl::Duration timeout = absl::InfiniteDuration();
  CallOptions call;
};

// For RemoteTensorDict::Take.
struct TakeOptions {
  // The server ends the wait with DEADLINE_EXCEEDED after this long, and then no rows are taken.
  // Prefer this to `call.deadline`, which can pass just after the server has removed the rows, and
  // so lose them.
  absl::Duration timeout = absl::InfiniteDuration();
  // If set, the rows are stored under this name, replacing what it held. Otherwise they become a
  // result, which expires if this process dies.
  std::optional<std::string> save_as;
  CallOptions call;
};

// For RemoteTensorDict::Sample.
struct SampleOptions {
  // Whether a row may be drawn more than once.
  bool replacement = true;
  // A given seed always draws the same positions from the same number of rows, on every device. If
  // unset, the server picks a random seed.
  std::optional<uint64_t> seed;
  // Whether to fill Sampled::ids. Fails with kInvalidValue on a view that picks rows with Index.
  bool with_ids = false;
  DownloadOptions download;
};

// Where a server keeps a name's tensors: on its device, or in its host memory. The two are the same
// if its device is the CPU.
enum class Placement : uint8_t { kDevice, kHost };

// For Client::Put.
struct PutOptions {
  // These two are as in SaveOptions.
  std::optional<uint64_t> expected_version;
  absl::Duration ttl = absl::InfiniteDuration();
  // Whether the tensors are kept on the server's device or in its host memory.
  Placement placement = Placement::kDevice;
  CallOptions call;
  // Text that the name keeps until it is replaced, such as a file's header. At most 2 MiB.
  std::map<std::string, std::string> metadata;
  bool durable = true;  // As in SaveOptions.
};

}  // namespace tdserve
