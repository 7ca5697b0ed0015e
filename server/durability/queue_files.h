#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include "server/durability/checkpoint_index.h"
#include "server/store/live_queue.h"

namespace tdserve {

// Which files hold one queue's chunks, so that a checkpoint writes only new cells. It makes and
// reads no file itself. A copy may be changed, and dropped if its checkpoint fails.
class QueueFiles {
 public:
  using Part = CheckpointIndex::Part;
  struct Disk {
    absl::FunctionRef<absl::StatusOr<Part>(const TensorDict&)> save;
    absl::FunctionRef<bool(const Part&)> is_intact;
  };

  // Calls `read` unless the files have that version already.
  absl::StatusOr<CheckpointIndex::Queue> Save(absl::FunctionRef<absl::StatusOr<SavedQueue>()> read,
                                              uint64_t version, Disk disk);

  absl::StatusOr<Queue> Restore(
      const CheckpointIndex::Queue& entry, c10::Device device, absl::Time now,
      absl::FunctionRef<absl::StatusOr<TensorDict>(const Part&, c10::Device)> load);

 private:
  struct CellFile {
    Part part;
    std::vector<uint64_t> chunks;  // By their numbers.
    int64_t weight = 0;            // Of the cells that were written.
  };

  std::vector<CellFile> files_;  // Oldest first. A row's cell in a later one replaces the earlier.
  CheckpointIndex::Queue entry_;
};

}  // namespace tdserve
