#include "tdserve/client.h"

#include "client/cpp/handle.h"
#include "core/text.h"

namespace tdserve {

absl::StatusOr<Client> Client::Connect(std::string_view address) {
  if (address.find(':') == std::string_view::npos) {
    return Error(Reason::kInvalidValue, "address ", Quote(address),
                 " is not HOST:PORT or unix:PATH");
  }
  return Client(std::make_shared<Connection>(std::string(address)));
}

absl::StatusOr<RemoteTensorDict> Client::Put(std::string_view name, const TensorDict& td,
                                             const PutOptions& options) const {
  v1::PutRequest request;
  SetDestination(name, options, request);
  if (options.placement == Placement::kHost) request.set_placement(v1::PLACEMENT_HOST);
  TD_RETURN_IF_ERROR(
      Upload(*connection_, &Stub::PrepareAsyncPut, std::move(request), td, options.call).status());
  return (*this)[name];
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
                      .result_count = response.result_count()};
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
