#include "server/runtime/lane_tickets.h"

#include <absl/strings/escaping.h>
#include <openssl/rand.h>

#include "core/base/errors.h"
#include "proto/lane/ticket.h"

namespace tdserve {
namespace {

constexpr absl::Duration kLifetime = absl::Seconds(10);
// A ticket is used within milliseconds, so forgetting older ones bounds the memory and harms
// nobody.
constexpr size_t kMaxTickets = 8192;

absl::StatusOr<std::string> Secret() {
  std::string bytes(16, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(bytes.size())) !=
      1)
    return Error(Reason::kInternal, "there is no randomness for a ticket");
  return absl::BytesToHexString(bytes);
}

}  // namespace

void LaneTickets::Offer(int direct_port, std::string shared_path) {
  const absl::MutexLock lock(mu_);
  offer_.set_direct_port(direct_port);
  offer_.set_shared_path(std::move(shared_path));
}

absl::StatusOr<v1::OpenLaneResponse> LaneTickets::Issue(Rights rights, absl::Time now) {
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_lanes, lanes_.used() + 1, "lanes"));
  const absl::MutexLock lock(mu_);
  v1::OpenLaneResponse response = offer_;
  if (response.ByteSizeLong() == 0) return response;
  TD_ASSIGN_OR_RETURN(*response.mutable_ticket(), Secret());
  TD_ASSIGN_OR_RETURN(*response.mutable_countersign(), Secret());
  for (const std::string_view kind : {"shared", "direct"}) {
    if (issued_.size() == kMaxTickets) {
      tickets_.erase(issued_.front());
      issued_.pop_front();
    }
    issued_.push_back(WordFor(kind, response.ticket()));
    tickets_.emplace(issued_.back(), Ticket{rights, response.countersign(), now + kLifetime});
  }
  return response;
}

std::optional<LaneTickets::Ticket> LaneTickets::Redeem(std::string_view word, absl::Time now) {
  const absl::MutexLock lock(mu_);
  auto found = tickets_.extract(word);
  if (!found || found.mapped().expires <= now) return std::nullopt;
  return std::move(found.mapped());
}

}  // namespace tdserve
