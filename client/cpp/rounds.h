#pragma once

#include <optional>
#include <string>

#include "client/cpp/handle.h"

namespace tdserve {

// A pipeline's call: a request of one message, and its status once it has one.
struct SmallCall {
  SmallCall(RemoteTensorDict own_subject, const google::protobuf::Descriptor& request_type)
      : subject(std::move(own_subject)), method(MethodOf(request_type)) {}
  virtual ~SmallCall() = default;

  // These two keep the value, if they succeed.
  virtual absl::Status ReadReply(ClientLaneCall& on_lane) = 0;
  virtual absl::Status MakeAlone(Connection& through, const CallOptions& options,
                                 const RequestId& id) = 0;
  virtual void Fail(const absl::Status& failure) = 0;

  void End(const absl::Status& outcome) {
    status = outcome;
    if (!outcome.ok()) Fail(outcome);
  }
  bool writes() const { return RulesOf(method).applies_once(); }
  Connection& connection() const { return *Handle::Of(subject).connection; }

  const RemoteTensorDict subject;  // Which keeps a result alive until the call has been made.
  const google::protobuf::MethodDescriptor& method;
  std::string message;
  std::optional<absl::Status> status;
};

// Gives each of one server's calls its status, with many in each round trip. Once the server cannot
// be reached, the rest fail unsent.
void SendInRounds(Connection& connection, absl::Span<SmallCall* const> calls,
                  const CallOptions& options);

}  // namespace tdserve
