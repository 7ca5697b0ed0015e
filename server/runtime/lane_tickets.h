#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include "server/runtime/quota.h"
#include "server/runtime/rights.h"
#include "tdserve/v1/service.pb.h"

namespace tdserve {

// What lets a socket become a lane. Only a gRPC call, which has shown its token and certificate,
// gets a ticket. Thread-safe.
class LaneTickets {
 public:
  struct Ticket {
    Rights rights;
    std::string countersign;
    absl::Time expires;
  };

  // Where lanes connect. Until it is called, none is offered.
  void Offer(int direct_port, std::string shared_path) ABSL_LOCKS_EXCLUDED(mu_);

  // kLimitExceeded if no further lane may open.
  absl::StatusOr<v1::OpenLaneResponse> Issue(Rights rights, absl::Time now)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Nothing if it is unknown, used or late.
  std::optional<Ticket> Redeem(std::string_view word, absl::Time now) ABSL_LOCKS_EXCLUDED(mu_);

  Quota& lanes() { return lanes_; }

 private:
  Quota lanes_{&Limits::max_lanes, "lanes"};
  absl::Mutex mu_;
  v1::OpenLaneResponse offer_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<std::string, Ticket> tickets_ ABSL_GUARDED_BY(mu_);
  std::deque<std::string> issued_ ABSL_GUARDED_BY(mu_);  // The latest, whether used or not.
};

}  // namespace tdserve
