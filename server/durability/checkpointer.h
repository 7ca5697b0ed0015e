#pragma once

#include <optional>
#include <thread>
#include <vector>

#include <absl/functional/any_invocable.h>
#include <absl/synchronization/mutex.h>

#include "server/durability/data_folder.h"
#include "server/runtime/log.h"

namespace tdserve {

// Saves a store on a thread of its own: at intervals, on request, and when it stops. Thread-safe.
class Checkpointer {
 public:
  using Outcome = absl::StatusOr<DataFolder::Saved>;
  using Callback = absl::AnyInvocable<void(const Outcome&) &&>;
  struct State {
    absl::Time as_of;      // The moment that the folder reflects.
    absl::Status outcome;  // Of the last attempt.
  };

  Checkpointer(Store& store, Log& log) : store_(store), log_(log) {}
  ~Checkpointer() { Stop(/*save=*/false).IgnoreError(); }
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  // Restores the store from the folder, and starts. Before any other use, and only if there is a
  // folder.
  absl::Status Start(const std::filesystem::path& path, c10::Device device, absl::Duration interval)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Calls `done` after a checkpoint that starts later than this call. Requests that come together
  // share one. Failures are kCheckpointFailed.
  void Request(Callback done) ABSL_LOCKS_EXCLUDED(mu_);

  // Unset without a folder.
  std::optional<State> state() ABSL_LOCKS_EXCLUDED(mu_);

  // After the last Request and the last write. Lets go of the folder.
  absl::Status Stop(bool save) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  void Run(DataFolder folder, absl::Duration interval) ABSL_LOCKS_EXCLUDED(mu_);
  Outcome Save(DataFolder& folder, DataFolder::Writes writes) ABSL_LOCKS_EXCLUDED(mu_);
  bool HasWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    return stopping_ || !requests_.empty();
  }

  Store& store_;
  Log& log_;
  absl::Mutex mu_;
  std::optional<State> state_ ABSL_GUARDED_BY(mu_);
  std::vector<Callback> requests_ ABSL_GUARDED_BY(mu_);
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  DataFolder::Writes writes_ ABSL_GUARDED_BY(mu_) = DataFolder::Writes::kMayFollow;
  std::jthread thread_;
};

}  // namespace tdserve
