#include "tdserve/client.h"

#include "client/cpp/handle.h"
#include "core/text.h"
#include "proto/transport.h"

namespace tdserve {

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  if (options.retry_for > kOutcomeWindow / 2) {
    return Error(Reason::kInvalidValue, "retry_for must be at most ",
                 absl::FormatDuration(kOutcomeWindow / 2));
  }
  if (address.find(':') == std::string_view::npos) {
    return Error(Reason::kInvalidValue, "address ", Quote(address),
                 " is not HOST:PORT or unix:PATH");
  }
  return Client(std::make_shared<Connection>(std::string(address), options));
}

absl::StatusOr<RemoteTensorDict> Client::Put(std::string_view name, const TensorDict& td,
                                             const PutOptions& options) const {
  v1::PutRequest request;
  SetDestination(name, options, request);
  if (options.placement == Placement::kHost) request.set_placement(v1::PLACEMENT_HOST);
  TD_RETURN_IF_ERROR(
      Upload(*connection_, &Stub::PrepareAsyncPut, request, td, options.call).status());
  return (*this)[name];
}

absl::StatusOr<Appended> Client::Append(std::string_view name, const TensorDict& td,
                                        const AppendOptions& options) const {
  v1::AppendRequest request;
  request.set_name(name);
  SetExpectedVersion(options, request);
  if (options.max_rows) request.set_max_rows(*options.max_rows);
  TD_ASSIGN_OR_RETURN(const v1::AppendResponse response,
                      Upload(*connection_, &Stub::PrepareAsyncAppend, request, td, options.call));
  return Appended{response.version(), response.row_count(), response.first_id()};
}

absl::StatusOr<RemoteTensorDict> Client::Wait(std::string_view name,
                                              const WaitOptions& options) const {
  v1::WaitRequest request;
  request.set_name(name);
  request.set_newer_than(options.newer_than);
  request.set_min_rows(options.min_rows);
  TD_ASSIGN_OR_RETURN(const v1::WaitResponse response,
                      CallWaiting(*connection_, &Stub::PrepareAsyncWait, std::move(request),
                                  options.timeout, options.call));
  return Handle{connection_}.ToResult(response.result());
}

RemoteTensorDict Client::operator[](std::string_view name) const {
  return Handle::ToName(connection_, name);
}

absl::StatusOr<bool> Client::Contains(std::string_view name, const CallOptions& call) const {
  const absl::Status status = (*this)[name].Stat(call).status();
  if (status.ok() || ReasonOf(status) == Reason::kNameNotFound) return status.ok();
  return status;
}

absl::StatusOr<std::vector<TensorDictInfo>> Client::List(const CallOptions& call) const {
  std::vector<TensorDictInfo> infos;
  v1::ListRequest request;
  do {
    TD_ASSIGN_OR_RETURN(const v1::ListResponse page,
                        CallUnary(*connection_, &Stub::PrepareAsyncList, request, call));
    for (const v1::TensorDictInfo& info : page.tensordicts()) infos.push_back(FromProto(info));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return infos;
}

absl::Status Client::Delete(std::string_view name, const WriteOptions& write) const {
  v1::DeleteRequest request;
  request.set_name(name);
  SetExpectedVersion(write, request);
  return CallUnary(*connection_, &Stub::PrepareAsyncDelete, request, write.call).status();
}

absl::StatusOr<ServerStatus> Client::GetStatus(const CallOptions& call) const {
  TD_ASSIGN_OR_RETURN(
      const v1::GetStatusResponse response,
      CallUnary(*connection_, &Stub::PrepareAsyncGetStatus, v1::GetStatusRequest(), call));
  ServerStatus status{.server_version = response.server_version(),
                      .name_count = response.name_count(),
                      .result_count = response.result_count(),
                      .waiter_count = response.waiter_count()};
  for (const auto& memory : response.memory()) {
    status.memory.push_back({memory.device(), memory.used_bytes(), memory.max_bytes()});
  }
  return status;
}

void Client::WaitForReleases(absl::Duration timeout) const {
  connection_->WaitForBackground(timeout);
}

Traffic Client::traffic() const { return connection_->traffic(); }

}  // namespace tdserve
