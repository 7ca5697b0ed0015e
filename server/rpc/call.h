#pragma once

#include <atomic>
#include <string>
#include <string_view>
#include <type_traits>

#include <absl/functional/function_ref.h>
#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>

#include "core/base/errors.h"
#include "server/handlers/handlers.h"
#include "server/monitoring/metrics.h"
#include "server/rpc/gate.h"
#include "server/rpc/outcomes.h"
#include "server/runtime/quota.h"
#include "server/runtime/worker_pool.h"

namespace tdserve {

class StreamWatch;

// What every call needs from the server.
struct Runtime {
  Handlers& handlers;
  Store& store;
  Outcomes& outcomes;
  Checkpointer& checkpointer;
  WorkerPool& workers;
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
  } else if constexpr (requires { request.source(); }) {
    return request.source().name();
  } else if constexpr (requires { request.name(); }) {
    return request.name();
  } else {
    return {};
  }
}

template <typename T, typename... Candidates>
concept OneOf = (std::is_same_v<T, Candidates> || ...);

// Calls that are not listed here need the right to write. WriteBack decides for itself.
template <typename Request>
Rights RightsFor(const Request& request) {
  if constexpr (requires { request.inplace(); }) {
    return request.inplace() ? Rights::kReadWrite : Rights::kRead;
  } else {
    return OneOf<Request, v1::ListRequest, v1::StatRequest, v1::DescribeRequest, v1::KeysRequest,
                 v1::ContainsKeyRequest, v1::GetRequest, v1::FetchRequest, v1::GroupByRequest,
                 v1::SnapshotRequest, v1::RenewRequest, v1::ReleaseRequest, v1::WaitRequest,
                 v1::SampleRequest, v1::GetStatusRequest, v1::WriteBackRequest>
               ? Rights::kRead
               : Rights::kReadWrite;
  }
}

// What the reactors share.
class ServerCall {
 protected:
  using Step = absl::FunctionRef<absl::Status()>;

  // `request` is empty for an upload.
  template <typename Request>
  ServerCall(const Runtime& runtime, grpc::CallbackServerContext& context, MemoryBudget::Use use,
             const Request& request)
      : ServerCall(runtime, context, use, request, RightsFor(request)) {
    // These change nothing, and their replies can be large.
    if (OneOf<Request, v1::ListRequest, v1::StatRequest, v1::GetStatusRequest>) request_id_.clear();
  }

  const Runtime& runtime() const { return runtime_; }
  Handlers& handlers() const { return runtime_.handlers; }
  const Metrics::Method& method() const { return method_; }
  void Post(WorkerPool::Task task) const { runtime_.workers.Post(std::move(task)); }
  void Cancel() const { context_.TryCancel(); }

  // Refuses a call that lacks the rights, finds the server overloaded, or is meant for an earlier
  // instance. Otherwise it holds a place in `quota`, if there is one, until its Outcome.
  absl::Status Admit(Quota* quota = nullptr);

  // Runs `step` within the limits and the budget, unless the client has gone.
  absl::Status Run(Step step) const;

  // As Run, for the step that commits and fills `response`. If another attempt with this request id
  // has succeeded, it gives that reply instead.
  absl::Status RunOnce(google::protobuf::Message& response, Step step) const;

  // Whether there was such a reply to put in `response`.
  bool Recall(google::protobuf::Message& response) const;

  // Call it once, for the status to finish with. `reply` is a unary call's.
  grpc::Status Outcome(const absl::Status& status, std::string_view subject,
                       const google::protobuf::Message* reply = nullptr);

 private:
  ServerCall(const Runtime& runtime, grpc::CallbackServerContext& context, MemoryBudget::Use use,
             const google::protobuf::Message& request, Rights needed);

  const Runtime& runtime_;
  grpc::CallbackServerContext& context_;
  const Metrics::Method& method_;
  MemoryBudget::Use use_;
  Rights needed_;
  absl::Time start_;
  std::string request_id_;
  Quota::Slot slot_;
};

}  // namespace tdserve
