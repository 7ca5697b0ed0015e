#pragma once

#include <csignal>
#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <sys/types.h>

// What the tdserve program does to its whole process, and a library must not.

namespace tdserve {

// Tunes the allocators and OpenMP for serving. An operator's own settings stand. Call it before any
// thread starts, and before libtorch first allocates.
void TuneProcess();

// Left alone, libtorch starts a thread per core for each worker, and ends the process if it cannot.
// This bounds those teams by what is useful and what can be started. RESOURCE_EXHAUSTED if even
// the workers cannot. Returns for how many of `lanes`, at least 1, there are threads and
// descriptors to spare.
absl::StatusOr<int64_t> PlanThreads(int workers, int64_t lanes);

// The requests that end the program. Make it before any thread starts, so that only Wait sees the
// signals.
class StopRequests {
 public:
  // The end of the process `parent` is one, unless that is 0.
  explicit StopRequests(pid_t parent);

  // For any thread, once the device has failed.
  static void RequestForFailure();

  // The words that follow "stopping" in the log; none if there was no request in that time.
  std::optional<std::string> Wait(absl::Duration timeout) const;

 private:
  bool ParentHasEnded() const;

  sigset_t signals_{};
  pid_t parent_;
  bool is_direct_child_;
};

}  // namespace tdserve
