#include "server/call.h"

#include "core/names.h"
#include "core/text.h"
#include "proto/transport.h"

namespace tdserve {
namespace {

constexpr size_t kMaxRequestIdBytes = 64;

}  // namespace

ServerCall::ServerCall(const Runtime& runtime, grpc::CallbackServerContext& context,
                       MemoryBudget::Use use)
    : runtime_(runtime), context_(context), use_(use), request_id_(Header(kRequestIdHeader)) {}

std::string_view ServerCall::Header(const char* name) const {
  const auto& headers = context_.client_metadata();
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view()
                                : std::string_view(found->second.data(), found->second.size());
}

absl::Status ServerCall::Admit() const {
  if (request_id_.size() > kMaxRequestIdBytes) {
    return Malformed("the request id has more than ", kMaxRequestIdBytes, " characters");
  }
  if (const std::string_view instance = Header(kInstanceHeader);
      !instance.empty() && instance != handlers().instance_id()) {
    return Error(Reason::kUnknownOutcome,
                 "the server has restarted, so it cannot tell whether an earlier attempt of this "
                 "call was applied");
  }
  if (runtime_.workers.IsFull())
    return absl::UnavailableError("the server is overloaded; try again later");
  return absl::OkStatus();
}

absl::Status ServerCall::Run(Step step) const {
  if (context_.IsCancelled()) return absl::CancelledError("the call was cancelled");
  const MemoryBudget::Scope scope(runtime_.budget, use_);
  return CatchErrors(step);
}

absl::Status ServerCall::RunOnce(google::protobuf::Message& response, Step step) const {
  if (request_id_.empty()) return Run(step);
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

grpc::Status ServerCall::Outcome(const absl::Status& status, std::string_view subject) const {
  if (status.ok() || subject.empty()) return ToGrpc(status, context_);
  return ToGrpc(
      WithContext(status, (IsResult(subject) ? "result " : "tensordict ") + Quote(subject)),
      context_);
}

}  // namespace tdserve
