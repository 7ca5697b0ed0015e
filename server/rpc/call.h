#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>

#include "core/base/errors.h"
#include "server/handlers/handlers.h"
#include "server/monitoring/metrics.h"
#include "server/rpc/gate.h"
#include "server/runtime/outcomes.h"
#include "server/runtime/quota.h"
#include "server/runtime/worker_pool.h"
#include "server/store/write_queues.h"

namespace tdserve {

class StreamWatch;

// What every call needs from the server.
struct Runtime {
  const handlers::Context& context;
  Store& store;
  Outcomes& outcomes;
  WorkerPool& workers;
  WorkerPool& upkeep;  // For the calls that keep results alive, which must not wait behind data.
  WriteQueues& write_queues;
  StreamWatch& streams;
  Quotas& quotas;
  Log& log;
  std::atomic<bool>& saw_internal_error;  // Which may mean that the device has failed.
  const Gate& gate;
  const Metrics& metrics;
  const MemoryBudget& budget;
  const Limits& limits;
};

// The tensordict that a request is about, or an empty string.
template <typename Request>
std::string_view SubjectOf(const Request& request) {
  if constexpr (requires { request.view(); }) {
    return request.view().name();
  } else if constexpr (requires { request.name(); }) {
    return request.name();
  } else if constexpr (requires { request.source(); }) {
    return request.source().name();
  } else {
    return {};
  }
}

// The name that a request writes, if it writes. SaveAs reads a view and writes another name.
template <typename Request>
std::string_view TargetOf(const Request& request) {
  if constexpr (requires { request.name(); }) {
    return request.name();
  } else {
    return SubjectOf(request);
  }
}

// What a call needs to know of its client, whichever transport has brought it. Thread-safe.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // kUnauthenticated for a client that may do nothing.
  virtual absl::StatusOr<Rights> RightsOfClient() const = 0;
  // Empty if there is none.
  virtual std::string_view Header(const char* name) const = 0;
  virtual bool HasClientGone() const = 0;
  virtual std::string DescribeClient() const = 0;
};

// What all transports share: one call's access, its place in the queues, its retries and its
// metrics, all by the rules that the protocol gives its method.
//
// A call is admitted without blocking, before anything of its request is parsed. Its steps then run
// one at a time.
class AnyCall {
 protected:
  using Step = absl::FunctionRef<absl::Status()>;

  AnyCall(const Runtime& runtime, const Exchange& exchange,
          const google::protobuf::Descriptor& request_type);

  const Runtime& runtime() const { return runtime_; }
  const Metrics::Method& method() const { return method_; }
  void Post(WorkerPool::Task task) const { workers_.Post(std::move(task)); }

  // Refuses a call that lacks the rights, finds the server overloaded, or is a retry whose outcome
  // is not known. Otherwise it holds a place in `quota`, if there is one, until it concludes.
  absl::Status Admit(Quota* quota = nullptr);

  // Takes a place in `quota`, and then gives up the one that it had.
  absl::Status MoveTo(Quota& quota);

  // Parses an admitted call's request, which can take many times its size in memory, and makes
  // those checks of Admit that depend on it.
  template <typename Request>
  absl::Status Parse(const grpc::ByteBuffer& bytes, Request& request) {
    TD_RETURN_IF_ERROR(ParseInto(bytes, request));
    if constexpr (requires { request.inplace(); }) {
      if (request.inplace() && rules_.needs() == v1::RIGHTS_WRITE_IF_INPLACE)
        TD_RETURN_IF_ERROR(AdmitWrite());
    }
    KeepForLog(request);
    return absl::OkStatus();
  }

  // These two keep what the write-ahead log needs of a write: its first message, and its value.
  template <typename Request>
  void KeepForLog(Request& request) {
    if (journal() == nullptr || !logged_.method.empty()) return;
    logged_.method = method_.name();
    if constexpr (requires { request.release_value(); }) {
      std::unique_ptr<v1::ValueChunk> value(request.release_value());
      std::unique_ptr<v1::View> source(request.release_source());
      logged_.request = request.SerializeAsString();
      request.set_allocated_value(value.release());
      request.set_allocated_source(source.release());
    } else {
      logged_.request = request.SerializeAsString();
    }
  }
  void KeepValueForLog(const Value& value, c10::Device device);

  // Runs `task` now or, while the log has no room for this write, later on a worker.
  template <typename Task>
  void WhenLogHasRoom(Task task) const {
    if (journal() == nullptr || !journal()->log.MustWait()) return std::move(task)();
    journal()->log.Park(
        [&workers = workers_, task = std::move(task)]() mutable { workers.Post(std::move(task)); });
  }

  // Calls `reply` with the status to end the call with: now or, if a success must wait for a sync,
  // from the thread that makes it. No thread waits meanwhile.
  template <typename Reply>
  void WhenDurable(const absl::Status& status, Reply reply) const {
    if (!status.ok() || !MustAwaitSync()) return reply(status);
    journal()->log.WhenSynced(sync_through_, std::move(reply));
  }
  bool MustAwaitSync() const { return sync_through_ > 0 && journal()->log.replies_wait(); }

  // Runs `task` now, or if this call writes, as soon as it is the only one to write `name`.
  void InTurn(std::string_view name, WorkerPool::Task task) const;
  // Likewise for a call that also writes `other`, unless that is empty.
  void InTurn(std::string_view name, std::string_view other, WorkerPool::Task task) const;

  // Runs `step` within the limits and the budget, unless the client has gone.
  absl::Status Run(Step step) const;

  // As Run, for the step that commits and fills `response`. If another attempt with this request id
  // has succeeded, it gives that reply instead.
  absl::Status RunOnce(google::protobuf::Message& response, Step step) const;

  // Whether there was such a reply to put in `response`.
  bool Recall(google::protobuf::Message& response) const;

  // Says that the call waits for its name to change, so its time does not make it a slow one.
  void NoteWaiting() const { has_waited_ = true; }

  // Counts and logs the call, and gives the status to finish it with. Call it once. `reply` is a
  // unary call's.
  absl::Status Account(const absl::Status& status, std::string_view subject,
                       const google::protobuf::Message* reply = nullptr);

 private:
  template <typename Response>
  friend class BlockedCall;

  // Null unless this call writes and the server has a log.
  Journal* journal() const { return writes_ ? runtime_.context.checkpointer.journal() : nullptr; }
  absl::StatusOr<std::string> Apply(google::protobuf::Message& response, Step step) const;
  void NoteRecalled() const;

  absl::Status AdmitWrite();
  absl::Status ParseInto(const grpc::ByteBuffer& bytes, google::protobuf::Message& request) const;

  const Runtime& runtime_;
  const Exchange& exchange_;
  const v1::CallRules& rules_;
  const Metrics::Method& method_;
  WorkerPool& workers_;
  const absl::Time start_;
  // Copies, because a waiting call may look at them after gRPC has freed its headers.
  const std::string request_id_;  // Empty unless the call applies once.
  std::optional<Outcomes::Caller> caller_;
  Rights rights_ = Rights::kRead;
  bool writes_ = false;
  bool is_for_queue_;
  Quota::Slot slot_;
  mutable LoggedCall::Call logged_;
  // What the reply vouches for; 0 for nothing. A waiting call may look for its reply on two
  // threads.
  mutable std::atomic<WriteLog::Position> sync_through_ = 0;
  mutable std::atomic<bool> has_waited_ = false;
};

class GrpcExchange : public Exchange {
 public:
  GrpcExchange(const Gate& gate, grpc::CallbackServerContext& context)
      : gate_(gate), context_(context) {}

  absl::StatusOr<Rights> RightsOfClient() const override { return gate_.RightsOf(context_); }
  std::string_view Header(const char* name) const override { return RequestHeader(context_, name); }
  bool HasClientGone() const override { return context_.IsCancelled(); }
  std::string DescribeClient() const override { return context_.peer(); }

 protected:
  grpc::CallbackServerContext& context() const { return context_; }

 private:
  const Gate& gate_;
  grpc::CallbackServerContext& context_;
};

// The base of gRPC's reactors. It is admitted on gRPC's thread, and its steps run on workers.
class ServerCall : GrpcExchange, protected AnyCall {
 protected:
  ServerCall(const Runtime& runtime, grpc::CallbackServerContext& context,
             const google::protobuf::Descriptor& request_type)
      : GrpcExchange(runtime.gate, context), AnyCall(runtime, *this, request_type) {}

  const AnyCall& call() const { return *this; }
  void Cancel() const { context().TryCancel(); }

  grpc::Status Conclude(const absl::Status& status, std::string_view subject,
                        const google::protobuf::Message* reply = nullptr);
};

}  // namespace tdserve
