#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <absl/functional/any_invocable.h>
#include <absl/synchronization/mutex.h>

#include "proto/codec/value_stream.h"
#include "server/durability/commit_gate.h"
#include "server/durability/log_file.h"
#include "server/runtime/log.h"

namespace tdserve {

// Appends writes to a data folder's log, and syncs it on a thread of its own. Thread-safe.
//
// The files on disk, after the checkpoint, always give a prefix of the writes. Where that cannot be
// kept up by appending, the log takes nothing until a checkpoint has started a new file and
// replaced all earlier ones. That is so after a failed sync, when the system may have dropped pages
// and called them clean, and at each start, since the last process may have ended just after one.
//
// Locks, in this order: `append_mu_` for writing to the file, `sync_mu_` for syncing it, and `mu_`,
// which is never held for either. So appends go on during a sync, and the next covers them all.
class WriteLog {
 public:
  // A count of writes. It rises with each.
  using Position = uint64_t;
  using Synced = absl::AnyInvocable<void(const absl::Status&) &&>;
  using Task = absl::AnyInvocable<void() &&>;

  struct Options {
    std::filesystem::path folder;
    bool replies_wait = false;  // For the sync of their write.
    int64_t max_bytes = 0;
    uint64_t last_file = 0;  // No number up to this is used again, even if its file is missing.
    // Called, without `mu_`, when NeedsCheckpoint may have become true.
    std::function<void()> on_needs_checkpoint;
  };
  struct State {
    int64_t bytes = 0;
    absl::Status refusal;  // Of all writes, or else of the last.
    int64_t write_count = 0;
    int64_t sync_count = 0;
  };

  WriteLog(Options options, Log& log);
  ~WriteLog();
  WriteLog(const WriteLog&) = delete;
  WriteLog& operator=(const WriteLog&) = delete;

  bool replies_wait() const { return options_.replies_wait; }
  CommitGate& gate() { return gate_; }
  State state() ABSL_LOCKS_EXCLUDED(mu_);

  // Whether a write should wait for a checkpoint before it starts. If so, Park runs `task`, which
  // must not block, once that has ended in either way; or at once, if it just has.
  bool MustWait() const { return must_wait_; }
  void Park(Task task) ABSL_LOCKS_EXCLUDED(mu_);
  int64_t parked_count() const { return parked_count_; }

  // From inside the gate. `value` may be null. A failure, kLogFailed if it is the log's own, leaves
  // nothing that a restart would apply.
  absl::StatusOr<Position> Append(v1::LoggedWrite write, ValueWriter* value)
      ABSL_LOCKS_EXCLUDED(append_mu_, mu_);
  Position end() ABSL_LOCKS_EXCLUDED(mu_);

  // Calls `done`, which must not block, once the writes up to `position` are durable; or with
  // UNAVAILABLE, if they cannot be made so now.
  void WhenSynced(Position position, Synced done) ABSL_LOCKS_EXCLUDED(mu_);
  void Sync() ABSL_LOCKS_EXCLUDED(sync_mu_, mu_);

  // The rest is for the one thread that makes checkpoints.

  bool NeedsCheckpoint() ABSL_LOCKS_EXCLUDED(mu_);
  // With the gate closed: has later writes go to a file of their own, and returns its number.
  absl::StatusOr<uint64_t> Cut() ABSL_LOCKS_EXCLUDED(append_mu_, mu_);
  // After each attempt, even one that did not get to Cut. Success means that the checkpoint is
  // durable, and that the files before the cut have been removed.
  void EndCheckpoint(const absl::Status& outcome) ABSL_LOCKS_EXCLUDED(append_mu_, mu_);

 private:
  // The frames that one write has added so far.
  struct Extent {
    int64_t begin = -1;
    int64_t bytes = 0;
    bool may_pass_bound = false;
  };

  absl::Status CheckAccepts(bool may_pass_bound = false) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status AppendFrames(v1::LogFrame& message, ValueWriter* value, Extent& extent)
      ABSL_LOCKS_EXCLUDED(append_mu_);
  // On failure the file is as it was before the write of `extent`, unless others have followed it.
  absl::Status AppendFrame(std::string& frame, Extent& extent)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(append_mu_);
  void TakeBack(const Extent& extent) ABSL_EXCLUSIVE_LOCKS_REQUIRED(append_mu_);

  void RunSyncs() ABSL_LOCKS_EXCLUDED(mu_);
  bool HasSyncWork() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  void SyncFile() ABSL_EXCLUSIVE_LOCKS_REQUIRED(sync_mu_) ABSL_LOCKS_EXCLUDED(mu_);
  void Break(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(sync_mu_)
      ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status InFile(const absl::Status& status, uint64_t number) const;
  // Lets go of the calls whose wait is over.
  void Release() ABSL_LOCKS_EXCLUDED(mu_);
  void UpdateMustWait() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Options options_;
  Log& log_;
  CommitGate gate_;
  std::atomic<uint64_t> last_write_number_ = 0;
  std::atomic<bool> must_wait_ = true;
  std::atomic<int64_t> parked_count_ = 0;

  absl::Mutex append_mu_ ABSL_ACQUIRED_BEFORE(sync_mu_);
  absl::Mutex sync_mu_ ABSL_ACQUIRED_BEFORE(mu_);
  // These two change under both locks above, so either is enough to use them.
  std::unique_ptr<File> file_;  // Null until the first cut.
  uint64_t file_number_ = 0;
  int64_t file_bytes_ ABSL_GUARDED_BY(append_mu_) = 0;
  int64_t previous_file_bytes_ ABSL_GUARDED_BY(append_mu_) = 0;
  bool has_file_failed_ ABSL_GUARDED_BY(sync_mu_) = false;

  absl::Mutex mu_;
  int64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;  // Of all its files.
  // The first position stands for all that earlier processes have written.
  Position end_ ABSL_GUARDED_BY(mu_) = 1;
  Position synced_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t sync_count_ ABSL_GUARDED_BY(mu_) = 0;
  Position cut_at_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_starting_ ABSL_GUARDED_BY(mu_) = true;  // Until the first checkpoint has been tried.
  absl::Status broken_ ABSL_GUARDED_BY(mu_);      // Why it takes nothing until a checkpoint.
  bool was_broken_at_cut_ ABSL_GUARDED_BY(mu_) = false;
  absl::Status checkpoint_failure_ ABSL_GUARDED_BY(mu_);  // Of the last attempt.
  absl::Status append_failure_ ABSL_GUARDED_BY(mu_);      // Likewise.
  std::vector<std::pair<Position, Synced>> awaiting_sync_ ABSL_GUARDED_BY(mu_);
  std::vector<Task> parked_ ABSL_GUARDED_BY(mu_);
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  absl::CondVar sync_wanted_;
  std::jthread syncer_;
};

}  // namespace tdserve
