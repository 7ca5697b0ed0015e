#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

namespace tdserve {

// The replies of recent calls by request id, so that a retried write applies once. Failures are not
// kept: they changed nothing, and may be tried again. Thread-safe.
class Outcomes {
 public:
  Outcomes(absl::Duration window, std::function<absl::Time()> clock)
      : window_(window), clock_(std::move(clock)) {}

  // Runs `apply`, which must not throw, unless it has succeeded for this id; then returns that
  // reply.
  absl::StatusOr<std::string> Once(std::string_view id,
                                   absl::FunctionRef<absl::StatusOr<std::string>()> apply)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Waits for an attempt that is being applied.
  std::optional<std::string> Recall(std::string_view id) ABSL_LOCKS_EXCLUDED(mu_);

  // Forgets the replies that are older than the window.
  void RemoveExpired() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  std::optional<std::string> AwaitReply(std::string_view id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const absl::Duration window_;
  const std::function<absl::Time()> clock_;
  absl::Mutex mu_;
  absl::CondVar settled_;
  // Unset while an attempt is being applied.
  absl::flat_hash_map<std::string, std::optional<std::string>> replies_ ABSL_GUARDED_BY(mu_);
  std::deque<std::pair<absl::Time, std::string>> by_expiry_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tdserve
