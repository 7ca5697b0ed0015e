#include "server/rpc/outcomes.h"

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
                                           absl::FunctionRef<absl::StatusOr<std::string>()> apply) {
  {
    const absl::MutexLock lock(mu_);
    if (std::optional<std::string> reply = AwaitReply(id)) return *std::move(reply);
    TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_kept_replies, std::ssize(replies_) + 1,
                                  "replies kept for retries"));
    replies_.emplace(id, std::nullopt);
  }
  absl::StatusOr<std::string> reply = apply();
  const absl::MutexLock lock(mu_);
  if (reply.ok()) {
    replies_[id] = *reply;
    by_expiry_.emplace_back(clock_() + window_, id);
  } else {
    replies_.erase(id);
  }
  settled_.SignalAll();
  return reply;
}

std::optional<std::string> Outcomes::Recall(std::string_view id) {
  const absl::MutexLock lock(mu_);
  return AwaitReply(id);
}

void Outcomes::RemoveExpired() {
  const absl::MutexLock lock(mu_);
  for (const absl::Time now = clock_(); !by_expiry_.empty() && by_expiry_.front().first <= now;
       by_expiry_.pop_front()) {
    replies_.erase(by_expiry_.front().second);
  }
}

}  // namespace tdserve
