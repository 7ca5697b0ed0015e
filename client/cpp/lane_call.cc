#include "client/cpp/lane_call.h"

#include "client/cpp/call.h"
#include "core/base/text.h"

namespace tdserve {
namespace {

// A server says every few seconds that a call is still waiting, but not while it works on that
// call.
constexpr absl::Duration kMaxSilenceWhileWaiting = absl::Minutes(2);

}  // namespace

absl::StatusOr<std::unique_ptr<ClientLaneCall>> ClientLaneCall::Start(
    Connection& connection, const google::protobuf::MethodDescriptor& method,
    const CallOptions& options, const RequestId& id, bool may_wait) {
  if (RulesOf(method).needs_grpc()) return nullptr;
  TD_ASSIGN_OR_RETURN(std::unique_ptr<ClientLaneCall> call, StartMany(connection, options));
  if (call == nullptr) return nullptr;
  call->may_wait_ = may_wait;
  TD_RETURN_IF_ERROR(call->Begin(method, id));
  return call;
}

absl::StatusOr<std::unique_ptr<ClientLaneCall>> ClientLaneCall::StartMany(
    Connection& connection, const CallOptions& options) {
  TD_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane, TakeLane(connection, options));
  if (lane == nullptr) return nullptr;
  std::unique_ptr<ClientLaneCall> call(new ClientLaneCall(connection, std::move(lane), options));
  TD_RETURN_IF_ERROR(call->Explain(call->OnTick(0)));
  return call;
}

absl::Status ClientLaneCall::Begin(const google::protobuf::MethodDescriptor& method,
                                   const RequestId& id) {
  ++begun_calls_;
  if (id.id.empty()) return lane_->Send(Lane::Kind::kCall, method.name());
  return lane_->Send(Lane::Kind::kCall, absl::StrCat(method.name(), "\n", id.id, "\n",
                                                     id.instance_id, "\n", id.caller));
}

absl::Status ClientLaneCall::AddCall(const google::protobuf::MethodDescriptor& method,
                                     const RequestId& id, std::string_view request) {
  TD_RETURN_IF_ERROR(Begin(method, id));
  connection_.CountSent(request.size());
  return Explain(lane_->Send(Lane::Kind::kLastMessage, request));
}

ClientLaneCall::ClientLaneCall(Connection& connection, std::unique_ptr<Lane> lane,
                               const CallOptions& options)
    : connection_(connection),
      lane_(std::move(lane)),
      options_(options),
      last_heard_(absl::Now()),
      last_progress_(last_heard_) {
  lane_->set_on_tick([this](int64_t moved_bytes) { return OnTick(moved_bytes); });
  on_stop_.emplace(options.stop_token, [this] { lane_->HangUp(); });
}

ClientLaneCall::~ClientLaneCall() {
  on_stop_.reset();
  if (has_sent_all_ && ended_calls_ == begun_calls_) connection_.lanes().GiveBack(std::move(lane_));
}

absl::Status ClientLaneCall::OnTick(int64_t moved_bytes) {
  const absl::Time now = absl::Now();
  if (moved_bytes > 0) last_heard_ = now;
  if (moved_bytes > 0 && (!has_sent_all_ || lane_->payload_left() > 0)) last_progress_ = now;
  if (options_.stop_token.stop_requested()) return absl::CancelledError("the call was cancelled");
  if (now >= options_.deadline) return absl::DeadlineExceededError("Deadline Exceeded");
  if (may_wait_ && has_sent_all_)
    return now - last_heard_ > kMaxSilenceWhileWaiting
               ? absl::UnavailableError("it has gone silent")
               : absl::OkStatus();
  if (now - last_progress_ < options_.idle_timeout) return absl::OkStatus();
  return absl::DeadlineExceededError("no progress for " +
                                     absl::FormatDuration(options_.idle_timeout));
}

absl::Status ClientLaneCall::Explain(const absl::Status& failure) const {
  if (!absl::IsUnavailable(failure)) return failure;
  if (options_.stop_token.stop_requested()) return absl::CancelledError("the call was cancelled");
  return WithContext(
      failure, absl::StrCat("the server at ", Escape(connection_.address()), " is unavailable"));
}

absl::StatusOr<bool> ClientLaneCall::AfterSending(const absl::Status& sent, bool is_last) {
  const absl::Status flushed = sent.ok() ? lane_->Flush() : sent;
  last_progress_ = absl::Now();
  has_sent_all_ = is_last && flushed.ok();
  if (has_sent_all_) return false;
  // A refusal that has come meanwhile says more than the failure that it may have caused.
  const absl::StatusOr<bool> has_reply = lane_->HasFrame();
  if (has_reply.value_or(false)) return false;
  TD_RETURN_IF_ERROR(Explain(flushed.ok() ? has_reply.status() : flushed));
  return true;
}

absl::StatusOr<bool> ClientLaneCall::Receive(google::protobuf::Message& response) {
  last_progress_ = absl::Now();  // The caller's own time is not the server's.
  absl::StatusOr<Lane::Frame> frame = lane_->Receive();
  while (frame.ok() && frame->kind == Lane::Kind::kAlive) frame = lane_->Receive();
  TD_RETURN_IF_ERROR(Explain(frame.status()));
  may_wait_ = false;
  last_progress_ = absl::Now();
  if (frame->kind == Lane::Kind::kEnd) {
    ++ended_calls_;
    TD_RETURN_IF_ERROR(Explain(DecodeStatus(frame->message)));
    return false;
  }
  connection_.CountReceived(frame->message.size() + lane_->payload_left());
  if (frame->kind != Lane::Kind::kMessage || !response.ParseFromString(frame->message))
    return Malformed("the server sent no valid ", response.GetTypeName());
  return true;
}

absl::Status ClientLaneCall::ReadPayload(ValueReader& reader) {
  return Explain(ReadPayloadInto(reader, *lane_));
}

absl::Status ClientLaneCall::ReceiveOnly(google::protobuf::Message& response) {
  TD_ASSIGN_OR_RETURN(const bool has_reply, Receive(response));
  TD_ASSIGN_OR_RETURN(const bool has_more, has_reply ? Receive(response) : true);
  return has_more ? Malformed("the server did not send one reply") : absl::OkStatus();
}

}  // namespace tdserve
