#pragma once

#include <memory>
#include <string>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "proto/lane/lane.h"
#include "tdserve/client.h"
#include "tdserve/v1/service.pb.h"

namespace tdserve {

// A connection's lanes that no call is using, and what it has learned about opening more.
// Thread-safe.
class LanePool {
 public:
  using AskForTicket = absl::FunctionRef<absl::StatusOr<v1::OpenLaneResponse>()>;

  // `address` is the server's for gRPC. A direct lane would bypass TLS, so with that there is none.
  LanePool(std::string address, Transport wanted, bool uses_tls)
      : address_(std::move(address)), wanted_(wanted), uses_tls_(uses_tls) {}

  // Null if the call should go over gRPC. It fails if the server cannot be reached at all, or if a
  // lane was insisted on and there is none.
  absl::StatusOr<std::unique_ptr<Lane>> Take(AskForTicket ask, absl::Time deadline)
      ABSL_LOCKS_EXCLUDED(mu_);

  // For a lane whose call has ended in good order.
  void GiveBack(std::unique_ptr<Lane> lane) ABSL_LOCKS_EXCLUDED(mu_);

  static Transport KindOf(const Lane& lane) {
    return PortOf(lane.socket()) == 0 ? Transport::kShared : Transport::kDirect;
  }

 private:
  std::vector<Transport> KindsToTry() ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<std::unique_ptr<Lane>> Open(Transport kind, const v1::OpenLaneResponse& offer,
                                             absl::Duration time) const;

  const std::string address_;
  const Transport wanted_;
  const bool uses_tls_;
  absl::Mutex mu_;
  // With when each was last used, the latest last.
  std::vector<std::pair<std::unique_ptr<Lane>, absl::Time>> idle_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<Transport, absl::Time> left_alone_until_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tdserve
