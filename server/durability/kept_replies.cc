#include "server/durability/kept_replies.h"

#include <algorithm>
#include <vector>

#include <absl/strings/numbers.h>

#include "proto/rpc/transport.h"
#include "server/runtime/outcomes.h"

namespace tdserve {
namespace {

// The most recent are kept. As many as a running server is sure to remember.
constexpr size_t kMaxCallers = Outcomes::kRememberedCallers;

uint64_t NumberOf(const KeptReplies::Reply& reply) { return reply.caller().call_number(); }

bool HasExpired(const KeptReplies::Reply& reply, absl::Time now) {
  return absl::FromUnixMicros(reply.unix_us()) + kOutcomeWindow <= now;
}

}  // namespace

uint64_t KeptReplies::StartOfRound(std::string_view request_id, uint64_t call_number) {
  constexpr size_t kMaxSuffixBytes = 4;
  request_id.remove_prefix(request_id.size() - std::min(request_id.size(), kMaxSuffixBytes));
  const size_t dot = request_id.rfind('.');
  uint64_t position = 0;
  const bool is_in_round = dot != std::string_view::npos &&
                           absl::SimpleAtoi(request_id.substr(dot + 1), &position) &&
                           position < kNumbersPerRound && position <= call_number;
  return is_in_round ? call_number - position : call_number;
}

// They may come in any order: a call that its client had given up on can arrive after the next.
void KeptReplies::AddTo(Round& round, Reply reply) {
  auto* const place = std::ranges::lower_bound(round, NumberOf(reply), {}, NumberOf);
  if (place != round.end() && NumberOf(*place) == NumberOf(reply)) {
    *place = std::move(reply);
  } else {
    round.insert(place, std::move(reply));
  }
  const uint64_t start = StartOfRound(round.back().request_id(), NumberOf(round.back()));
  round.erase(round.begin(), std::ranges::lower_bound(round, start, {}, NumberOf));
}

void KeptReplies::Add(Reply reply) {
  const absl::Time now = absl::FromUnixMicros(reply.unix_us());
  const absl::MutexLock lock(mu_);
  if (reply.has_caller()) {
    Round& round = by_caller_[reply.caller().name_hash()];
    AddTo(round, std::move(reply));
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
  for (auto& [caller, round] : by_caller_) {
    callers.emplace_back(round.back().unix_us(), caller);
    if (!HasExpired(round.back(), now)) continue;
    Reply last = std::move(round.back());
    last.clear_request_id();
    last.clear_response();
    round = Round{std::move(last)};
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
  for (const auto& [caller, round] : by_caller_)
    all.mutable_replies()->Add(round.begin(), round.end());
  for (const Reply& reply : without_caller_) *all.add_replies() = reply;
  return all;
}

}  // namespace tdserve
