#pragma once

#include <cstdint>

#include <absl/status/status.h>
#include <absl/time/time.h>

namespace tdserve {

// Bounds on what a server stores and accepts. Each field is also a flag of the tdserve program:
// max_bytes is --max-bytes. docs/limits.md says how memory is counted.
//
// Unless a field says otherwise, a call that would pass a limit fails with RESOURCE_EXHAUSTED and a
// message that names the flag. The reason is kOutOfMemory for the three memory budgets, and
// kLimitExceeded for the rest.
struct Limits {
  // The budget for tensors on the server's device. 0 means four fifths of an accelerator's memory
  // or, if the device is the CPU, half of the machine's or the container's memory.
  int64_t max_bytes = 0;
  // The budget for tensors in host memory when the device is an accelerator; ignored on the CPU. 0
  // means half of the machine's or the container's memory.
  int64_t max_host_bytes = 0;
  // The budget for keys, shapes and non-tensor data. 0 means a quarter of the machine's or the
  // container's memory.
  int64_t max_metadata_bytes = 0;

  int64_t max_names = int64_t{1} << 20;    // Stored names.
  int64_t max_results = int64_t{1} << 20;  // Results that are alive at one time.

  // The limits in this group can be lowered but not raised: clients rely on the defaults, which
  // also keep replies under 4 MiB.
  int64_t max_name_bytes = 1024;
  int64_t max_key_bytes = 4096;            // Of each name in a NestedKey.
  int64_t max_key_depth = 64;              // Levels of nested tensordicts and lazy stacks.
  int64_t max_rank = 32;                   // Dimensions of a shape or a batch size.
  int64_t max_entries = int64_t{1} << 23;  // In one upload, counting those of every member.
  int64_t max_non_tensor_values = int64_t{1} << 26;  // In one entry.
  int64_t max_key_sets = 10'000;                     // In one call of SplitKeys.

  int64_t max_batch_size = int64_t{1} << 32;  // The product of a tensordict's batch sizes.
  int64_t max_index_rows = int64_t{1} << 26;  // Rows that one call lists, samples or writes.
  int64_t max_view_steps = 64;  // Calls of At, Index, Select and the like in one view.

  // Uploads, and streamed replies, that are under way at one time.
  int64_t max_uploads = 4096;
  int64_t max_downloads = 4096;
  // Calls of Wait, Take and Checkpoint that are under way at one time.
  int64_t max_waiters = 65'536;
  // The server keeps the reply to each write for two minutes, so that a retry is answered without
  // being applied again. This bounds the number of those replies.
  int64_t max_kept_replies = int64_t{1} << 24;
  // Calls that wait for a worker thread and, counted separately, writes that wait for an earlier
  // write to the same name. Past it, new calls fail with UNAVAILABLE, which the SDKs retry.
  int64_t max_queued_calls = 4096;
  // How long a client may send or read nothing in the middle of a transfer. After that an upload
  // fails with kLimitExceeded, and a download is cancelled.
  absl::Duration idle_timeout = absl::Minutes(2);

  int64_t max_queue_columns = 1024;  // Of one queue.
  int64_t max_consumers = 64;        // Likewise.

  // Open lanes, each with a thread. Further clients use gRPC.
  int64_t max_lanes = 1024;

  // Fails with kInvalidValue, naming the flag, if a field is out of range. Only the three memory
  // budgets may be 0, and no field may be negative.
  absl::Status Validate() const;
};

}  // namespace tdserve
