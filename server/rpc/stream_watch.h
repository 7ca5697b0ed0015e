#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "server/rpc/call.h"

namespace tdserve {

// An upload or a download. Between its steps it waits for its client, and StreamWatch may act on
// it.
class StreamingCall : protected ServerCall {
 public:
  StreamingCall(const StreamingCall&) = delete;
  StreamingCall& operator=(const StreamingCall&) = delete;

 protected:
  StreamingCall(const Runtime& runtime, grpc::CallbackServerContext& context,
                const google::protobuf::Descriptor& request_type)
      : ServerCall(runtime, context, request_type) {}
  ~StreamingCall() override = default;

  // Starts the watch. Until then the call may do as it likes, and from then on only in steps.
  void Watch();

  // Runs `step` on the pool, unless the call has been closed by then.
  void PostStep(WorkerPool::Task step) const;

  // In a step, or in TimeOut.
  void NoteProgress(size_t bytes) const;
  void Close() const;

  // In OnDone. After it, no step runs and the watch leaves the call alone.
  void Detach() const;

  // Never during a step. Gives up the pinned buffers; may throw what libtorch throws.
  virtual void Pause() = 0;
  virtual void TimeOut(const absl::Status& cause) = 0;

 private:
  friend class StreamWatch;

  // Outlives the call while a step is queued or the watch looks at it.
  struct Link {
    absl::Mutex mu;
    StreamingCall* call ABSL_GUARDED_BY(mu) = nullptr;
    int64_t recent_bytes ABSL_GUARDED_BY(mu) = 0;
    absl::Time idle_since ABSL_GUARDED_BY(mu) = absl::InfiniteFuture();
    std::optional<absl::Time> swept_at ABSL_GUARDED_BY(mu);
  };

  const std::shared_ptr<Link> link_ = std::make_shared<Link>();
};

// Takes the pinned buffers from slow streams, and ends those whose client has gone quiet.
// Thread-safe.
class StreamWatch {
 public:
  // A stream that has not moved a chunk between two sweeps is slow.
  void Sweep(absl::Time now, absl::Duration idle_timeout) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  friend class StreamingCall;

  absl::Mutex mu_;
  std::vector<std::weak_ptr<StreamingCall::Link>> links_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tdserve
