#include "server/runtime/outcomes.h"

#include <algorithm>
#include <utility>

#include "core/base/errors.h"
#include "core/base/limits.h"

namespace tdserve {

std::optional<std::string> Outcomes::AwaitReply(std::string_view id) {
  for (auto found = replies_.find(id); found != replies_.end(); found = replies_.find(id)) {
    if (found->second) return found->second;
    settled_.Wait(&mu_);
  }
  return std::nullopt;
}

absl::StatusOr<std::string> Outcomes::Once(std::string_view id,
                                           absl::FunctionRef<absl::StatusOr<std::string>()> apply,
                                           std::optional<Caller> caller) {
  {
    const absl::MutexLock lock(mu_);
    if (std::optional<std::string> reply = AwaitReply(id)) return *std::move(reply);
    if (abandoned_.contains(id)) return absl::CancelledError("the call was abandoned");
    if (caller) TD_RETURN_IF_ERROR(CheckNotForgottenLocked(id, *caller));
    TD_RETURN_IF_ERROR(CheckRoom());
    replies_.emplace(id, std::nullopt);
  }
  absl::StatusOr<std::string> reply = apply();
  const absl::MutexLock lock(mu_);
  if (reply.ok()) {
    Keep(id, *reply, caller);
  } else {
    replies_.erase(id);
  }
  settled_.SignalAll();
  return reply;
}

absl::Status Outcomes::CheckRoom() const {
  return CheckLimit(&Limits::max_kept_replies, std::ssize(replies_) + std::ssize(abandoned_) + 1,
                    "replies kept for retries");
}

void Outcomes::Keep(std::string_view id, std::string_view reply, std::optional<Caller> caller) {
  if (!id.empty()) {
    replies_[id] = reply;
    by_expiry_.emplace_back(clock_() + window_, id);
  }
  if (caller) {
    uint64_t& highest = highest_[caller->name_hash];
    highest = std::max(highest, caller->call_number);
  }
  if (highest_.size() == kRememberedCallers) older_highest_ = std::exchange(highest_, {});
}

void Outcomes::Restore(std::string_view id, std::string_view reply, std::optional<Caller> caller) {
  const absl::MutexLock lock(mu_);
  Keep(id, reply, caller);
}

absl::Status Outcomes::CheckNotForgotten(std::string_view id, Caller caller) {
  const absl::MutexLock lock(mu_);
  return CheckNotForgottenLocked(id, caller);
}

absl::Status Outcomes::CheckNotForgottenLocked(std::string_view id, Caller caller) {
  for (const HighestNumbers* numbers : {&highest_, &older_highest_}) {
    const auto highest = numbers->find(caller.name_hash);
    if (highest != numbers->end() && highest->second >= caller.call_number &&
        !replies_.contains(id)) {
      return Error(
          Reason::kUnknownOutcome,
          "an earlier attempt of this call may have been applied, and replies are kept for only ",
          absl::FormatDuration(window_));
    }
  }
  return absl::OkStatus();
}

std::optional<std::string> Outcomes::Recall(std::string_view id) {
  const absl::MutexLock lock(mu_);
  return AwaitReply(id);
}

absl::StatusOr<std::optional<std::string>> Outcomes::Abandon(std::string_view id) {
  const absl::MutexLock lock(mu_);
  if (std::optional<std::string> reply = AwaitReply(id)) return reply;
  if (abandoned_.contains(id)) return std::nullopt;
  TD_RETURN_IF_ERROR(CheckRoom());
  abandoned_.emplace(id);
  by_expiry_.emplace_back(clock_() + window_, id);
  return std::nullopt;
}

void Outcomes::RemoveExpired() {
  const absl::MutexLock lock(mu_);
  for (const absl::Time now = clock_(); !by_expiry_.empty() && by_expiry_.front().first <= now;
       by_expiry_.pop_front()) {
    replies_.erase(by_expiry_.front().second);
    abandoned_.erase(by_expiry_.front().second);
  }
}

}  // namespace tdserve
