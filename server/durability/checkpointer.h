#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <absl/functional/any_invocable.h>
#include <absl/synchronization/mutex.h>

#include "server/durability/data_folder.h"
#include "server/durability/logged_call.h"
#include "server/runtime/log.h"

namespace tdserve {

// Restores a store from its folder, and saves it on a thread of its own: at intervals, on request,
// when its write-ahead log needs that, and when it stops. Thread-safe.
class Checkpointer {
 public:
  using Outcome = absl::StatusOr<DataFolder::Saved>;
  using Callback = absl::AnyInvocable<void(const Outcome&) &&>;
  struct Options {
    std::filesystem::path folder;
    c10::Device device = c10::kCPU;
    absl::Duration interval;
    std::string durability;  // These three are as in ServerOptions.
    int64_t max_log_bytes = 0;
    std::optional<LogPlace> drop_log_from;
    // Applies a write of the log to the store, and returns its serialised reply.
    std::function<absl::StatusOr<std::string>(const v1::LoggedWrite&, const Value&)> redo;
  };
  struct State {
    absl::Time as_of;      // The moment that the checkpoint reflects.
    absl::Status outcome;  // Of the last attempt.
  };

  Checkpointer(Store& store, Log& log) : store_(store), log_(log) {}
  ~Checkpointer() { Stop(/*save=*/false).IgnoreError(); }
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  // Restores the store, and starts. Before any other use, and only if there is a folder.
  absl::Status Start(Options options) ABSL_LOCKS_EXCLUDED(mu_);

  // Empty without a folder.
  const std::string& durability() const { return options_.durability; }
  // Null without a write-ahead log.
  Journal* journal() const { return journal_.get(); }
  // Empty without one. Otherwise it is shared by the servers that have kept this folder's log
  // without a break, each of which knows what the earlier ones have applied.
  const std::string& lineage() const { return lineage_; }

  // Calls `done` after a checkpoint that starts later than this call. Requests that come together
  // share one. Failures are kCheckpointFailed.
  void Request(Callback done) ABSL_LOCKS_EXCLUDED(mu_);

  // Unset without a folder.
  std::optional<State> state() ABSL_LOCKS_EXCLUDED(mu_);

  // After the last Request and the last write. Lets go of the folder.
  absl::Status Stop(bool save) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  // Returns whether it has dropped a part of the log that may have been acknowledged.
  absl::StatusOr<bool> RedoLog(DataFolder& folder, const CheckpointIndex::Log& entry);
  void Run(DataFolder folder) ABSL_LOCKS_EXCLUDED(mu_);
  Outcome Save(DataFolder& folder, DataFolder::Writes writes) ABSL_LOCKS_EXCLUDED(mu_);
  Outcome CutAndSave(DataFolder& folder, DataFolder::Writes writes);
  bool HasRequest() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    return stopping_ || !requests_.empty();
  }
  bool HasWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return HasRequest() || log_has_asked_; }

  Store& store_;
  Log& log_;
  absl::Mutex mu_;
  std::optional<State> state_ ABSL_GUARDED_BY(mu_);
  std::vector<Callback> requests_ ABSL_GUARDED_BY(mu_);
  bool log_has_asked_ ABSL_GUARDED_BY(mu_) = false;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  DataFolder::Writes writes_ ABSL_GUARDED_BY(mu_) = DataFolder::Writes::kMayBeLost;
  // These three do not change after Start.
  Options options_;
  std::string lineage_;
  std::unique_ptr<Journal> journal_;
  std::jthread thread_;
};

}  // namespace tdserve
