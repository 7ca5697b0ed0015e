#include "server/rpc/call.h"

#include <absl/time/clock.h>

#include "core/base/names.h"
#include "core/base/text.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

constexpr size_t kMaxRequestIdBytes = 64;

bool ConcernsTheOperator(const absl::Status& status) {
  return absl::IsInternal(status) || absl::IsResourceExhausted(status) ||
         absl::IsUnavailable(status) || absl::IsUnauthenticated(status) ||
         absl::IsPermissionDenied(status);
}

}  // namespace

ServerCall::ServerCall(const Runtime& runtime, grpc::CallbackServerContext& context,
                       MemoryBudget::Use use, const google::protobuf::Message& request,
                       Rights needed)
    : runtime_(runtime),
      context_(context),
      method_(runtime.metrics.MethodOf(*request.GetDescriptor())),
      use_(use),
      needed_(needed),
      start_(absl::Now()),
      request_id_(RequestHeader(context, kRequestIdHeader)) {
  method_.CountReceived(request.ByteSizeLong());
}

absl::Status ServerCall::Admit(Quota* quota) {
  TD_ASSIGN_OR_RETURN(const Rights rights, runtime_.gate.RightsOf(context_));
  if (rights < needed_) return ReadOnlyTokenError();
  if (request_id_.size() > kMaxRequestIdBytes) {
    return Malformed("the request id has more than ", kMaxRequestIdBytes, " characters");
  }
  if (const std::string_view instance = RequestHeader(context_, kInstanceHeader);
      !instance.empty() && instance != handlers().instance_id()) {
    return Error(Reason::kUnknownOutcome,
                 "the server has restarted, so it cannot tell whether an earlier attempt of this "
                 "call was applied");
  }
  if (runtime_.workers.IsFull())
    return absl::UnavailableError("the server is overloaded (--max-queued-calls); try again later");
  if (quota == nullptr) return absl::OkStatus();
  const LimitScope limits(runtime_.limits);
  TD_ASSIGN_OR_RETURN(slot_, quota->Take());
  return absl::OkStatus();
}

absl::Status ServerCall::Run(Step step) const {
  if (context_.IsCancelled()) return absl::CancelledError("the call was cancelled");
  const LimitScope limits(runtime_.limits);
  const MemoryBudget::Scope scope(runtime_.budget, use_);
  return CatchErrors(step);
}

absl::Status ServerCall::RunOnce(google::protobuf::Message& response, Step step) const {
  if (request_id_.empty()) return Run(step);
  const LimitScope limits(runtime_.limits);
  TD_ASSIGN_OR_RETURN(const std::string reply,
                      runtime_.outcomes.Once(request_id_, [&]() -> absl::StatusOr<std::string> {
                        TD_RETURN_IF_ERROR(Run(step));
                        return response.SerializeAsString();
                      }));
  return response.ParseFromString(reply) ? absl::OkStatus()
                                         : Malformed("the request id was used for another call");
}

bool ServerCall::Recall(google::protobuf::Message& response) const {
  const std::optional<std::string> reply =
      request_id_.empty() ? std::nullopt : runtime_.outcomes.Recall(request_id_);
  return reply && response.ParseFromString(*reply);
}

grpc::Status ServerCall::Outcome(const absl::Status& status, std::string_view subject,
                                 const google::protobuf::Message* reply) {
  slot_.reset();
  method_.CountCall(status.code(), absl::Now() - start_);
  if (status.ok()) {
    if (reply != nullptr) method_.CountSent(reply->ByteSizeLong());
    return grpc::Status::OK;
  }
  const absl::Status named =
      subject.empty()
          ? status
          : WithContext(status, (IsResult(subject) ? "result " : "tensordict ") + Quote(subject));
  if (absl::IsInternal(status)) runtime_.saw_internal_error = true;
  if (ConcernsTheOperator(status))
    runtime_.log.WriteSparingly(
        absl::StrCat(method_.name(), " from ", context_.peer(), " failed: ", named.message()));
  return ToGrpc(named, context_);
}

}  // namespace tdserve
