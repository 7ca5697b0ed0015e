#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>

#include "client/cpp/connection.h"
#include "proto/lane/lane_values.h"
#include "proto/rpc/methods.h"

namespace tdserve {

// What makes the server apply a call once however often it is tried. Empty for a call that only
// reads.
struct RequestId {
  std::string id;
  std::string instance_id;
  std::string caller;
};

// Whether the server may hold a call back before its reply.
template <typename Request>
constexpr bool kMayWait = requires(const Request& request) { request.timeout_ms(); };

// One attempt of a call on a lane, which it gives back if the call ends in good order. Otherwise
// the lane is closed, which cancels the call.
class ClientLaneCall {
 public:
  // Null if the call should go over gRPC.
  template <typename Request>
  static absl::StatusOr<std::unique_ptr<ClientLaneCall>> Start(Connection& connection,
                                                               const CallOptions& options,
                                                               const RequestId& id) {
    return Start(connection, MethodOf(*Request::descriptor()), options, id, kMayWait<Request>);
  }

  // For several calls in one round trip: AddCall for each, SendCalls, and then each one's reply
  // followed by NextCall. That gives false if the reply has not been read to its end.
  static absl::StatusOr<std::unique_ptr<ClientLaneCall>> StartMany(Connection& connection,
                                                                   const CallOptions& options);
  absl::Status AddCall(const google::protobuf::MethodDescriptor& method, const RequestId& id,
                       std::string_view request);
  absl::Status SendCalls() { return AfterSending(absl::OkStatus(), /*is_last=*/true).status(); }
  bool NextCall() { return std::exchange(seen_ends_, ended_calls_) < ended_calls_; }

  ~ClientLaneCall();
  ClientLaneCall(const ClientLaneCall&) = delete;
  ClientLaneCall& operator=(const ClientLaneCall&) = delete;

  // Gives false if the server has answered already, and so wants no more.
  template <typename Request>
  absl::StatusOr<bool> Send(Request& request, bool is_last) {
    const absl::StatusOr<size_t> sent =
        SendMessage(*lane_, is_last ? Lane::Kind::kLastMessage : Lane::Kind::kMessage, request);
    connection_.CountSent(sent.value_or(0));
    return AfterSending(sent.status(), is_last);
  }

  // Gives false at the end of a call that has succeeded. A payload is left for ReadPayload.
  absl::StatusOr<bool> Receive(google::protobuf::Message& response);
  absl::Status ReadPayload(ValueReader& reader);

  // For a reply of one message.
  absl::Status ReceiveOnly(google::protobuf::Message& response);

 private:
  static absl::StatusOr<std::unique_ptr<ClientLaneCall>> Start(
      Connection& connection, const google::protobuf::MethodDescriptor& method,
      const CallOptions& options, const RequestId& id, bool may_wait);
  ClientLaneCall(Connection& connection, std::unique_ptr<Lane> lane, const CallOptions& options);

  absl::Status Begin(const google::protobuf::MethodDescriptor& method, const RequestId& id);
  absl::StatusOr<bool> AfterSending(const absl::Status& sent, bool is_last);
  absl::Status OnTick(int64_t moved_bytes);
  // What a failure of the lane means for the call.
  absl::Status Explain(const absl::Status& failure) const;

  Connection& connection_;
  std::unique_ptr<Lane> lane_;
  const CallOptions& options_;
  std::optional<std::stop_callback<std::function<void()>>> on_stop_;
  bool may_wait_ = false;  // Until its first reply.
  absl::Time last_heard_;
  absl::Time last_progress_;
  bool has_sent_all_ = false;
  int begun_calls_ = 0;
  int ended_calls_ = 0;
  int seen_ends_ = 0;  // By NextCall.
};

}  // namespace tdserve
