#include "client/cpp/call.h"

#include <absl/time/clock.h>

#include "core/base/text.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

absl::Status CheckText(const Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const bool nested = field->type() == FieldDescriptor::TYPE_MESSAGE;
    if (!nested && field->type() != FieldDescriptor::TYPE_STRING) continue;
    const bool repeated = field->is_repeated();
    const int count = repeated ? reflection.FieldSize(message, field) : 1;
    for (int i = 0; i < count; ++i) {
      if (nested) {
        TD_RETURN_IF_ERROR(CheckText(repeated ? reflection.GetRepeatedMessage(message, field, i)
                                              : reflection.GetMessage(message, field)));
        continue;
      }
      std::string scratch;
      const std::string& text =
          repeated ? reflection.GetRepeatedStringReference(message, field, i, &scratch)
                   : reflection.GetStringReference(message, field, &scratch);
      if (!IsUtf8(text)) return Error(Reason::kInvalidValue, Quote(text), " is not UTF-8");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRequest(const Message& request) {
  if (const auto bytes = static_cast<int64_t>(request.ByteSizeLong()); bytes > kMaxRequestBytes) {
    return Error(Reason::kLimitExceeded, "the request has ", FormatBytes(bytes), "; the limit is ",
                 FormatBytes(kMaxRequestBytes));
  }
  return CheckText(request);
}

absl::StatusOr<std::unique_ptr<Lane>> TakeLane(Connection& connection, const CallOptions& options) {
  // A lane holds a thread at each end for as long as its call lasts.
  if (Fiber::Current() != nullptr) return nullptr;
  return connection.lanes().Take(
      [&]() -> absl::StatusOr<v1::OpenLaneResponse> {
        CallOptions brief = options;  // Even for a call that may wait without end.
        brief.idle_timeout = std::min(options.idle_timeout, CallOptions().idle_timeout);
        v1::OpenLaneResponse offer;
        TD_RETURN_IF_ERROR(AttemptUnary(connection, &Stub::PrepareAsyncOpenLane,
                                        v1::OpenLaneRequest(), brief, {}, offer));
        return offer;
      },
      options.deadline);
}

Call::Call(Connection& connection, const CallOptions& options, const RequestId& id)
    : connection_(connection),
      idle_timeout_(options.idle_timeout),
      stop_token_(options.stop_token),
      on_stop_(options.stop_token, [this] { context_.TryCancel(); }) {
  if (event_.fiber == nullptr) own_queue_.emplace();
  context_.set_deadline(absl::ToChronoTime(options.deadline));
  connection.Authorize(context_);
  if (id.id.empty()) return;
  context_.AddMetadata(kRequestIdHeader, id.id);
  context_.AddMetadata(kInstanceHeader, id.instance_id);
  context_.AddMetadata(kCallerHeader, id.caller);
}

Call::~Call() {
  if (!own_queue_) return;
  own_queue_->Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (own_queue_->Next(&tag, &ok)) {
  }
}

bool Call::Wait() {
  const auto time_out = [this] {
    Abort(absl::DeadlineExceededError("no progress for " + absl::FormatDuration(idle_timeout_)));
  };
  if (Fiber* fiber = event_.fiber) {
    if (!fiber->EndsWithin(event_, idle_timeout_)) time_out();
    return fiber->Await(event_);
  }
  void* tag = nullptr;
  bool ok = false;
  if (queue()->AsyncNext(&tag, &ok, absl::ToChronoTime(absl::Now() + idle_timeout_)) ==
      grpc::CompletionQueue::TIMEOUT) {
    time_out();
    queue()->Next(&tag, &ok);
  }
  return ok;
}

void Call::Abort(const absl::Status& cause) {
  if (cause.ok()) return;
  cause_.Update(cause);
  context_.TryCancel();
}

absl::Status Call::Outcome(const grpc::Status& status) const {
  if (!cause_.ok()) return cause_;
  const absl::Status outcome = FromGrpc(status, context_);
  if (!absl::IsUnavailable(outcome)) return outcome;
  return WithContext(
      outcome, absl::StrCat("the server at ", Escape(connection_.address()), " is unavailable"));
}

// A server cannot send its reason to a client that does not read, so it just cancels.
absl::Status Call::OutcomeOfDownload(const grpc::Status& status) const {
  const absl::Status outcome = Outcome(status);
  if (!absl::IsCancelled(outcome) || !cause_.ok() || stop_token_.stop_requested()) return outcome;
  return absl::CancelledError(
      "the server cancelled the download. It does so when it stops, and when this process reads "
      "none of it for the server's --idle-timeout, as when it is suspended");
}

}  // namespace tdserve
