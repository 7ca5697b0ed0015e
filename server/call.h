#pragma once

#include <string>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>

#include "core/errors.h"
#include "server/handlers.h"
#include "server/outcomes.h"
#include "server/worker_pool.h"

namespace tdserve {

// What every call needs from the server.
struct Runtime {
  Handlers& handlers;
  Store& store;
  Outcomes& outcomes;
  WorkerPool& workers;
  const MemoryBudget& budget;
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

// What the reactors share.
class ServerCall {
 protected:
  using Step = absl::FunctionRef<absl::Status()>;

  ServerCall(const Runtime& runtime, grpc::CallbackServerContext& context, MemoryBudget::Use use);

  const Runtime& runtime() const { return runtime_; }
  Handlers& handlers() const { return runtime_.handlers; }
  void Post(WorkerPool::Task task) const { runtime_.workers.Post(std::move(task)); }

  // Refuses a call that finds the server overloaded, or that is meant for an earlier instance.
  absl::Status Admit() const;

  // Runs `step` within the budget, unless the client has gone.
  absl::Status Run(Step step) const;

  // As Run, for the step that commits and fills `response`. If another attempt with this request id
  // has succeeded, it gives that reply instead.
  absl::Status RunOnce(google::protobuf::Message& response, Step step) const;

  // Whether there was such a reply to put in `response`.
  bool Recall(google::protobuf::Message& response) const;

  grpc::Status Outcome(const absl::Status& status, std::string_view subject) const;

 private:
  std::string_view Header(const char* name) const;

  const Runtime& runtime_;
  grpc::CallbackServerContext& context_;
  MemoryBudget::Use use_;
  std::string request_id_;
};

}  // namespace tdserve
