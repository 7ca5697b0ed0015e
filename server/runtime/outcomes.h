#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

namespace tdserve {

// The replies of recent calls by request id, so that a retried write applies once. Failures are not
// kept: they changed nothing, and may be tried again.
//
// A retry can come after its reply is gone, as from a client that was suspended. No clock can tell
// that from the retry of a long call that never applied. So a caller numbers its calls and makes
// one at a time, and the highest number that has applied is kept for much longer. Thread-safe.
class Outcomes {
 public:
  // At least this many of the callers that wrote most recently are remembered, and at most twice as
  // many, at about 32 bytes each.
  static constexpr size_t kRememberedCallers = size_t{1} << 18;

  Outcomes(absl::Duration window, std::function<absl::Time()> clock)
      : window_(window), clock_(std::move(clock)) {}

  struct Caller {
    uint64_t name_hash;
    uint64_t call_number;
  };

  // Runs `apply`, which must not throw, unless it has succeeded for this id; then returns that
  // reply, or fails as CheckNotForgotten does.
  absl::StatusOr<std::string> Once(std::string_view id,
                                   absl::FunctionRef<absl::StatusOr<std::string>()> apply,
                                   std::optional<Caller> caller = {}) ABSL_LOCKS_EXCLUDED(mu_);

  // kUnknownOutcome if no reply is kept for `id`, though this call or a later one of its caller has
  // applied.
  absl::Status CheckNotForgotten(std::string_view id, Caller caller) ABSL_LOCKS_EXCLUDED(mu_);

  // Waits for an attempt that is being applied.
  std::optional<std::string> Recall(std::string_view id) ABSL_LOCKS_EXCLUDED(mu_);

  // As Recall. If there is no reply, Once fails with CANCELLED for this id throughout the window.
  absl::StatusOr<std::optional<std::string>> Abandon(std::string_view id) ABSL_LOCKS_EXCLUDED(mu_);

  // Notes a call that an earlier run of the server has applied. `id` is empty if its reply is gone.
  void Restore(std::string_view id, std::string_view reply, std::optional<Caller> caller)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Forgets the replies that are older than the window.
  void RemoveExpired() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  using HighestNumbers =
      absl::flat_hash_map<uint64_t, uint64_t>;  // By the hash of the caller's name.

  absl::Status CheckNotForgottenLocked(std::string_view id, Caller caller)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckRoom() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Keep(std::string_view id, std::string_view reply, std::optional<Caller> caller)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::optional<std::string> AwaitReply(std::string_view id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const absl::Duration window_;
  const std::function<absl::Time()> clock_;
  absl::Mutex mu_;
  absl::CondVar settled_;
  // Unset while an attempt is being applied.
  absl::flat_hash_map<std::string, std::optional<std::string>> replies_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_set<std::string> abandoned_ ABSL_GUARDED_BY(mu_);
  std::deque<std::pair<absl::Time, std::string>> by_expiry_ ABSL_GUARDED_BY(mu_);
  HighestNumbers highest_ ABSL_GUARDED_BY(mu_);
  HighestNumbers older_highest_ ABSL_GUARDED_BY(mu_);  // Replaced whenever the other is full.
};

}  // namespace tdserve
