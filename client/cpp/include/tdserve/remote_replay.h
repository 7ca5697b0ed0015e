#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "tdserve/batches.h"
#include "tdserve/remote_tensor_dict.h"
#include "tdserve/replay_types.h"

namespace tdserve {

// For Client::OpenReplay. The fields are those of ReplaySettings. One that is unset gets its
// default in a new replay buffer, and is not checked in an existing one.
struct ReplayOptions {
  std::optional<int64_t> max_rows;
  std::optional<double> alpha;
  std::optional<NestedKey> episode;
  std::optional<int64_t> min_rows;
  std::optional<double> samples_per_insert;
  std::optional<double> slack;  // By default `samples_per_insert` times `min_rows`.
  CallOptions call;
  std::optional<bool> durable;  // As in SaveOptions.
};

// For RemoteReplay::Append.
struct ReplayAppendOptions {
  // One for each row, or one for all. With none, the rows get the largest present priority.
  std::vector<double> priorities;
  // The server ends a wait for samples with DEADLINE_EXCEEDED after this long, and adds nothing.
  absl::Duration timeout = absl::InfiniteDuration();
  CallOptions call;
};

// For RemoteReplay::Sample.
struct ReplaySampleOptions {
  // If set, the count is of slices: this many consecutive steps of one episode, drawn by the
  // priority of the first. The batch size then starts with the count and this.
  std::optional<int64_t> slice_len;
  // If set, only these entries are gathered.
  std::optional<std::vector<NestedKey>> select;
  bool replacement = true;
  // The same seed draws the same rows after the same history.
  std::optional<uint64_t> seed;
  // If set, the rows are padded as by TensorDict::Pad.
  std::optional<PadOptions> padding;
  // The server ends a wait for appends with DEADLINE_EXCEEDED after this long.
  absl::Duration timeout = absl::InfiniteDuration();
  DownloadOptions download;
};

// The result of RemoteReplay::Sample.
struct ReplaySample {
  TensorDict rows;
  TensorDict lengths;                 // As in Padded. Empty without padding.
  std::vector<int64_t> ids;           // Of each row, slice after slice.
  std::vector<double> probabilities;  // Of each row or slice.
  double min_probability = 0;         // Of any that could have been drawn.
  int64_t row_count = 0;              // In the buffer.
};

// A handle to a replay buffer: an appended name whose rows are drawn by priority, singly or as
// slices of episodes, at a rate that may be tied to that of the appends. docs/replay.md has the
// rules.
//
//   auto replay = client.OpenReplay("buffer", {.max_rows = 1'000'000, .alpha = 0.6});
//   if (!replay.ok()) return replay.status();
//   auto batch = replay->Sample(256);
//   if (!batch.ok()) return batch.status();
//   return replay->UpdatePriorities(batch->ids, Train(batch->rows)).status();
//
// The methods of RemoteTensorDict work on it too; their Sample draws uniformly and never waits. The
// ones below fail with kWrongType once Put or SaveAs has replaced the name.
class RemoteReplay : public RemoteTensorDict {
 public:
  // As Client::Append, after waiting for the rate limiter. Fails with kInvalidValue for a priority
  // that is negative or not finite.
  absl::StatusOr<Appended> Append(const TensorDict& rows,
                                  const ReplayAppendOptions& options = {}) const;

  // Waits for `min_rows`, the rate limiter and something to draw, and downloads `count` rows or
  // slices.
  absl::StatusOr<ReplaySample> Sample(int64_t count, const ReplaySampleOptions& options = {}) const;

  // Samples without end, up to `prefetch` batches ahead. A seed rises by one with each batch.
  BatchStream<ReplaySample> Batches(int64_t count, ReplaySampleOptions options = {},
                                    int prefetch = 2) const;

  // Gives the rows one priority each, or one for all. Rows that have gone are skipped and counted.
  // Fails with kIndexOutOfRange for an id that no row has had.
  absl::StatusOr<UpdatedRows> UpdatePriorities(absl::Span<const int64_t> ids,
                                               absl::Span<const double> priorities,
                                               const CallOptions& call = {}) const;

  // Reports the settings, and the counts of rows and of waiting calls.
  absl::StatusOr<ReplayCounts> Counts(const CallOptions& call = {}) const;

  // Removes all rows and entries, and starts the counts again.
  absl::Status Clear(const CallOptions& call = {}) const;

  // The same calls without blocking; see Future.
  Future<Appended> AppendAsync(const TensorDict& rows,
                               const ReplayAppendOptions& options = {}) const;
  Future<ReplaySample> SampleAsync(int64_t count, const ReplaySampleOptions& options = {}) const;
  Future<UpdatedRows> UpdatePrioritiesAsync(absl::Span<const int64_t> ids,
                                            absl::Span<const double> priorities,
                                            const CallOptions& call = {}) const;
  Future<ReplayCounts> CountsAsync(const CallOptions& call = {}) const;
  Future<void> ClearAsync(const CallOptions& call = {}) const;

 private:
  friend class Client;
  explicit RemoteReplay(RemoteTensorDict name) : RemoteTensorDict(std::move(name)) {}
};

}  // namespace tdserve
