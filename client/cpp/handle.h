#pragma once

#include <memory>
#include <string_view>

#include "client/cpp/call.h"
#include "core/ops/view.h"
#include "tdserve/remote_tensor_dict.h"

namespace tdserve {

// The immutable inside of a RemoteTensorDict.
struct Handle {
  static RemoteTensorDict ToName(std::shared_ptr<Connection> connection, std::string_view name,
                                 std::optional<uint64_t> written_version = {});
  static const Handle& Of(const RemoteTensorDict& td) { return *td.handle_; }

  RemoteTensorDict ToResult(const v1::Result& result) const;
  RemoteTensorDict WithStep(const ViewStep& step) const;
  RemoteTensorDict WithStepsOf(const v1::View& other) const;

  // kInvalidValue if `name` belongs on another of the client's servers.
  absl::Status CheckCanSaveAs(std::string_view name) const;

  // A request with this handle's view.
  template <typename Request>
  Request Reading() const {
    Request request;
    *request.mutable_view() = view;
    return request;
  }

  std::shared_ptr<Connection> connection;
  v1::View view;
  Connection::Lease lease;  // Null for a name.
  std::optional<uint64_t> written_version;
};

// A server's backend may be one that this process has never heard of.
c10::Device DeviceNamed(const std::string& name);

TensorDictInfo FromProto(const v1::TensorDictInfo& message, const Connection& connection);

// As Upload, with the content of `source`, which stays where it is if that is the same server.
template <typename Request, typename Response, typename AnyStub>
absl::StatusOr<Response> UploadFrom(Connection& connection,
                                    UploadMethod<Request, Response, AnyStub> method,
                                    Request request, const RemoteTensorDict& source,
                                    const CallOptions& options) {
  Value value;
  if (const Handle& handle = Handle::Of(source); handle.connection.get() == &connection) {
    *request.mutable_source() = handle.view;
  } else {
    TD_ASSIGN_OR_RETURN(value, source.Fetch({.call = options}));
  }
  return Upload(connection, method, request, value, options);
}

template <typename Request>
Request On(std::string_view name) {
  Request request;
  request.set_name(name);
  return request;
}

template <typename Request>
Request WaitingOn(std::string_view name, absl::Duration timeout) {
  auto request = On<Request>(name);
  if (timeout != absl::InfiniteDuration()) request.set_timeout_ms(CeilToMs(timeout));
  return request;
}

template <typename Request, typename Options>
void SetExpectedVersion(const Options& options, Request& request) {
  if (options.expected_version) request.set_expected_version(*options.expected_version);
}

// For Put and SaveAs.
template <typename Request, typename Options>
void SetDestination(std::string_view name, const Options& options, Request& request) {
  request.set_name(name);
  SetExpectedVersion(options, request);
  if (!options.durable) request.set_durable(false);
  if (options.ttl == absl::InfiniteDuration()) return;
  request.set_ttl_ms(CeilToMs(options.ttl));
}

}  // namespace tdserve
