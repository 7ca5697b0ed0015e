#pragma once

#include <list>
#include <string>
#include <thread>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "proto/lane/lane.h"
#include "server/rpc/call.h"
#include "tdserve/server.h"

namespace tdserve {

// Listens for lanes, and gives each a thread that checks its ticket and serves its calls. All that
// a lane holds goes when its socket closes.
class LaneServer {
 public:
  explicit LaneServer(const Runtime& runtime) : runtime_(runtime) {}
  ~LaneServer() { Stop(absl::InfinitePast()); }
  LaneServer(const LaneServer&) = delete;
  LaneServer& operator=(const LaneServer&) = delete;

  // A failure to listen is only logged if the address was "auto", since gRPC can carry every call.
  absl::Status Start(const ServerOptions& options);

  // Closes the idle lanes, and lets each of the others end its call.
  void RefuseCalls() ABSL_LOCKS_EXCLUDED(mu_);
  // Likewise, and closes all at `deadline`. Returns when their threads have ended.
  void Stop(absl::Time deadline) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Open {
    const Lane* lane = nullptr;  // Null once its thread is done with it.
    bool is_busy = false;
    std::thread thread;
  };

  absl::StatusOr<int> ListenFor(std::string_view kind, const std::string& address);
  void Accept(const Descriptor& listener, bool is_shared) ABSL_LOCKS_EXCLUDED(mu_);
  void Serve(Lane& lane, bool is_shared, Open& open) ABSL_LOCKS_EXCLUDED(mu_);
  void JoinEnded() ABSL_LOCKS_EXCLUDED(mu_);
  bool HaveAllEnded() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Runtime& runtime_;
  std::list<Descriptor> listeners_;
  std::vector<std::jthread> acceptors_;
  std::string socket_file_;  // To remove at the end.
  std::atomic<int64_t> shared_bytes_left_ = 0;

  absl::Mutex mu_;
  std::list<Open> open_ ABSL_GUARDED_BY(mu_);
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace tdserve
