#include "client/cpp/lane_pool.h"

#include <absl/strings/strip.h>
#include <absl/time/clock.h>

#include "core/base/errors.h"
#include "proto/lane/ticket.h"
#include "proto/rpc/address.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

// No server restarts so fast, so a lane that was just used is not asked whether it has hung up.
constexpr absl::Duration kTrustedFor = absl::Milliseconds(1);
constexpr absl::Duration kTick = absl::Milliseconds(20);  // How late a deadline may be noticed.
constexpr absl::Duration kTimeToOpen = absl::Seconds(1);
constexpr absl::Duration kLeaveAloneFor = absl::Minutes(1);
constexpr absl::Duration kMaxTimeUnused = absl::Minutes(1);  // The server waits twice as long.

std::string_view NameOf(Transport kind) { return kind == Transport::kShared ? "shared" : "direct"; }

// Of HOST:PORT, which may follow one of gRPC's schemes. Empty for a Unix socket.
std::string HostOf(std::string_view address) {
  if (address.starts_with("unix")) return {};
  for (const std::string_view scheme : {"dns:///", "ipv4:", "ipv6:"})
    absl::ConsumePrefix(&address, scheme);
  return std::string(address.substr(0, address.rfind(':')));
}

}  // namespace

std::vector<Transport> LanePool::KindsToTry() {
  if (wanted_ != Transport::kAuto) return {wanted_};
  std::vector<Transport> kinds;
  const absl::MutexLock lock(mu_);
  for (const Transport kind : {Transport::kShared, Transport::kDirect}) {
    if (left_alone_until_[kind] <= absl::Now()) kinds.push_back(kind);
  }
  return kinds;
}

absl::StatusOr<std::unique_ptr<Lane>> LanePool::Open(Transport kind,
                                                     const v1::OpenLaneResponse& offer,
                                                     absl::Duration time) const {
  const bool is_shared = kind == Transport::kShared;
  const std::string host = HostOf(address_);
  if (is_shared ? offer.shared_path().empty() : offer.direct_port() == 0)
    return absl::UnavailableError("the server offers none");
  if (!is_shared && (uses_tls_ || host.empty()))
    return absl::UnavailableError("it needs a HOST:PORT without TLS");
  TD_ASSIGN_OR_RETURN(Descriptor socket,
                      Dial(is_shared ? absl::StrCat(kUnixScheme, offer.shared_path())
                                     : absl::StrCat(host, ":", offer.direct_port()),
                           time));
  GiveUpSendingAfter(socket, absl::Milliseconds(kKeepaliveMs * 3 / 2));
  auto lane = std::make_unique<Lane>(std::move(socket), kTick);
  lane->set_on_tick([deadline = absl::Now() + time](int64_t) {
    return absl::Now() < deadline ? absl::OkStatus() : absl::UnavailableError("it does not answer");
  });
  TD_RETURN_IF_ERROR(lane->SendHello(WordFor(NameOf(kind), offer.ticket())));
  TD_ASSIGN_OR_RETURN(const std::string word, lane->ReceiveHello(is_shared));
  if (word != offer.countersign()) return absl::UnavailableError("something else answers there");
  return lane;
}

absl::StatusOr<std::unique_ptr<Lane>> LanePool::Take(AskForTicket ask, absl::Time deadline) {
  if (wanted_ == Transport::kGrpc) return nullptr;
  {
    const absl::MutexLock lock(mu_);
    std::erase_if(idle_, [oldest = absl::Now() - kMaxTimeUnused](const auto& one) {
      return one.second < oldest;
    });
    while (!idle_.empty()) {
      std::unique_ptr<Lane> lane = std::move(idle_.back().first);
      const bool was_just_used = absl::Now() - idle_.back().second < kTrustedFor;
      idle_.pop_back();
      if (was_just_used || !lane->HasHungUp()) return lane;
    }
  }
  const std::vector<Transport> kinds = KindsToTry();
  if (kinds.empty()) return nullptr;
  const absl::StatusOr<v1::OpenLaneResponse> offer = ask();
  // A released server knows no lanes, and a full one has no more. Any other failure is the call's.
  const bool has_none =
      absl::IsUnimplemented(offer.status()) || absl::IsResourceExhausted(offer.status());
  if (!offer.ok() &&
      (!has_none || (wanted_ != Transport::kAuto && !absl::IsUnimplemented(offer.status()))))
    return offer.status();
  for (const Transport kind : kinds) {
    // Most of the call's time is kept for gRPC.
    const absl::Duration time = std::clamp((deadline - absl::Now()) / 4, kTick, kTimeToOpen);
    absl::StatusOr<std::unique_ptr<Lane>> lane =
        Open(kind, offer.value_or(v1::OpenLaneResponse()), time);
    if (lane.ok()) return lane;
    if (wanted_ != Transport::kAuto) {
      return WithContext(lane.status(), absl::StrCat("cannot open a ", NameOf(kind), " lane"));
    }
    const absl::MutexLock lock(mu_);
    left_alone_until_[kind] = absl::Now() + kLeaveAloneFor;
  }
  return nullptr;
}

void LanePool::GiveBack(std::unique_ptr<Lane> lane) {
  const absl::MutexLock lock(mu_);
  idle_.emplace_back(std::move(lane), absl::Now());
}

}  // namespace tdserve
