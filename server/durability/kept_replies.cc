#include "server/durability/kept_replies.h"

#include <algorithm>
#include <vector>

#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

bool HasExpired(const KeptReplies::Reply& reply, absl::Time now) {
  return absl::FromUnixMicros(reply.unix_us()) + kOutcomeWindow <= now;
}

}  // namespace

void KeptReplies::Add(Reply reply) {
  const absl::Time now = absl::FromUnixMicros(reply.unix_us());
  const absl::MutexLock lock(mu_);
  if (reply.has_caller()) {
    // A call that its client had given up on may arrive after the next one.
    Reply& last = by_caller_[reply.caller().name_hash()];
    if (reply.caller().call_number() >= last.caller().call_number()) last = std::move(reply);
    if (by_caller_.size() >= 2 * kMaxCallers) Forget(now);
  } else if (!reply.request_id().empty()) {
    without_caller_.push_back(std::move(reply));
    while (!without_caller_.empty() && HasExpired(without_caller_.front(), now))
      without_caller_.pop_front();
  }
}

void KeptReplies::Forget(absl::Time now) {
  std::erase_if(without_caller_, [&](const Reply& reply) { return HasExpired(reply, now); });
  std::vector<std::pair<int64_t, uint64_t>> callers;  // Each after its time.
  for (auto& [caller, reply] : by_caller_) {
    callers.emplace_back(reply.unix_us(), caller);
    if (!HasExpired(reply, now)) continue;
    reply.clear_request_id();
    reply.clear_response();
  }
  if (callers.size() <= kMaxCallers) return;
  const auto first_kept = callers.end() - kMaxCallers;
  std::ranges::nth_element(callers, first_kept);
  for (auto old = callers.begin(); old != first_kept; ++old) by_caller_.erase(old->second);
}

v1::KeptReplies KeptReplies::List(absl::Time now) {
  const absl::MutexLock lock(mu_);
  Forget(now);
  v1::KeptReplies all;
  for (const auto& [caller, reply] : by_caller_) *all.add_replies() = reply;
  for (const Reply& reply : without_caller_) *all.add_replies() = reply;
  return all;
}

}  // namespace tdserve
