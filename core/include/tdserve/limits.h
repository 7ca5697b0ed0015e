#pragma once

#include <cstdint>

#include <absl/status/status.h>
#include <absl/time/time.h>

namespace tdserve {

// What a server accepts. Each field is a flag of the program: max_bytes is --max-bytes. Input past
// a limit fails with RESOURCE_EXHAUSTED and a message that names the flag.
struct Limits {
  // Tensors on the server's device. 0 means four fifths of an accelerator's memory or, for the CPU,
  // half of the machine's or the container's.
  int64_t max_bytes = 0;
  // Tensors in host memory, beside an accelerator. 0 means half of the machine or the container.
  int64_t max_host_bytes = 0;
  // Keys, shapes and non-tensor data. 0 means a quarter of the machine or the container.
  int64_t max_metadata_bytes = 0;

  int64_t max_names = int64_t{1} << 20;
  int64_t max_results = int64_t{1} << 20;

  // These can only be lowered: clients rely on them, and they keep replies under 4 MiB.
  int64_t max_name_bytes = 1024;
  int64_t max_key_bytes = 4096;  // Of each name in a key.
  int64_t max_key_depth = 64;    // Levels of nesting and of stacking.
  int64_t max_rank = 32;
  int64_t max_entries = int64_t{1} << 23;  // In one upload, counting those of every member.
  int64_t max_non_tensor_values = int64_t{1} << 26;  // In one entry.
  int64_t max_key_sets = 10'000;

  int64_t max_batch_size = int64_t{1} << 32;  // The product of a tensordict's batch sizes.
  int64_t max_index_rows = int64_t{1} << 26;  // Listed, drawn or written by one call.
  int64_t max_view_steps = 64;

  // Calls under way.
  int64_t max_uploads = 4096;
  int64_t max_downloads = 4096;
  int64_t max_waiters = 65'536;
  // Replies that are kept, for two minutes each, so that a retried call applies once.
  int64_t max_kept_replies = int64_t{1} << 24;
  // With this many calls waiting for a worker, new ones fail with UNAVAILABLE, which SDKs retry.
  int64_t max_queued_calls = 4096;
  // An upload or a download whose client sends or reads nothing for this long is ended.
  absl::Duration idle_timeout = absl::Minutes(2);

  absl::Status Validate() const;
};

}  // namespace tdserve
