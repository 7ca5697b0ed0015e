#include "tdserve/client.h"

#include <algorithm>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <grpcpp/generic/generic_stub.h>

#include "client/cpp/handle.h"
#include "client/cpp/placement.h"
#include "client/cpp/requests.h"
#include "core/base/text.h"
#include "proto/codec/convert_queue.h"
#include "proto/codec/convert_replay.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

absl::StatusOr<std::vector<std::string>> ParseAddresses(std::string_view text) {
  std::vector<std::string> addresses;
  for (std::string_view address : absl::StrSplit(text, ',')) {
    address = absl::StripAsciiWhitespace(address);
    if (address.find(':') == std::string_view::npos)
      return Error(Reason::kInvalidValue, "address ", Quote(address),
                   " is not HOST:PORT or unix:PATH");
    if (std::ranges::count(addresses, address) > 0)
      return Error(Reason::kInvalidValue, "address ", Quote(address), " is listed twice");
    addresses.emplace_back(address);
  }
  return addresses;
}

absl::StatusOr<Transport> TransportOf(const ClientOptions& options) {
  if (options.transport) return *options.transport;
  const std::string word = OrVariable({}, "TDSERVE_TRANSPORT");
  constexpr std::array<std::string_view, 4> kWords = {"auto", "shared", "direct", "grpc"};
  const auto* found = std::ranges::find(kWords, word.empty() ? "auto" : word);
  if (found != kWords.end()) return static_cast<Transport>(found - kWords.begin());
  return Error(Reason::kInvalidValue,
               "TDSERVE_TRANSPORT must be auto, shared, direct or grpc, got ", Quote(word));
}

// The health service's messages are so small that they need no generated code, which could clash
// with a program's own. An empty request asks about the whole server.
absl::Status CheckHealthOf(Connection& connection, const CallOptions& options) {
  constexpr std::string_view kServing = "\x08\x01";
  Call call(connection, options, {});
  grpc::Slice bytes;
  grpc::ByteBuffer reply;
  grpc::Status status;
  const auto rpc = grpc::GenericStub(connection.channel())
                       .PrepareUnaryCall(call.context(), "/grpc.health.v1.Health/Check",
                                         grpc::ByteBuffer(&bytes, 1), call.queue());
  rpc->StartCall();
  rpc->Finish(&reply, &status, call.tag());
  call.Wait();
  TD_RETURN_IF_ERROR(call.Outcome(status));
  if (reply.DumpToSingleSlice(&bytes).ok() && std::ranges::equal(bytes, kServing))
    return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the server at ", Escape(connection.address()), " is not serving"));
}

ServerStatus FromProto(const v1::GetStatusResponse& response) {
  ServerStatus status{.server_version = response.server_version(),
                      .metadata_bytes = response.metadata_bytes(),
                      .max_metadata_bytes = response.max_metadata_bytes(),
                      .name_count = response.name_count(),
                      .result_count = response.result_count(),
                      .waiter_count = response.waiter_count(),
                      .upload_count = response.upload_count(),
                      .download_count = response.download_count(),
                      .checkpoint_error = response.checkpoint_error(),
                      .reserved_bytes = response.reserved_bytes(),
                      .durability = response.durability(),
                      .log_bytes = response.log_bytes(),
                      .log_error = response.log_error()};
  for (const auto& memory : response.memory())
    status.memory.push_back({memory.device(), memory.used_bytes(), memory.max_bytes(),
                             memory.name_bytes(), memory.result_bytes()});
  for (const auto& holder : response.largest_names())
    status.largest_names.push_back({holder.name(), holder.held_bytes()});
  if (response.has_checkpoint_age_ms())
    status.checkpoint_age = absl::Milliseconds(response.checkpoint_age_ms());
  return status;
}

absl::StatusOr<ServerActivity> FromProto(const v1::GetActivityResponse& response) {
  ServerActivity activity{.uptime = absl::Microseconds(response.uptime_us()),
                          .instance_id = response.instance_id()};
  for (const auto& method : response.methods()) {
    activity.methods.push_back({method.name(), method.call_count(), method.error_count(),
                                method.received_bytes(), method.sent_bytes(),
                                absl::Microseconds(method.total_us())});
  }
  for (const auto& call : response.slow_calls()) {
    activity.slow_calls.push_back(
        {call.method(), call.name(), call.client(), absl::Microseconds(call.duration_us()),
         absl::Milliseconds(call.age_ms()), static_cast<absl::StatusCode>(call.code())});
  }
  for (const auto& queue : response.queues()) {
    TD_ASSIGN_OR_RETURN(QueueCounts counts, tdserve::FromProto(queue.counts(), c10::kCPU));
    activity.queues.push_back({queue.name(), std::move(counts)});
  }
  for (const auto& replay : response.replays())
    activity.replays.push_back({replay.name(), tdserve::FromProto(replay.counts())});
  return activity;
}

absl::Status HasSeveralServers() {
  return Error(Reason::kInvalidValue, "this client has several servers; ask each of servers()");
}

absl::StatusOr<Appended> FromProto(const absl::StatusOr<v1::AppendResponse>& response) {
  TD_RETURN_IF_ERROR(response.status());
  return AppendedBy(*response);
}

}  // namespace

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  if (options.retry_for > kOutcomeWindow / 2) {
    return Error(Reason::kInvalidValue, "retry_for must be at most ",
                 absl::FormatDuration(kOutcomeWindow / 2));
  }
  const std::string given = OrVariable(address, "TDSERVE_ADDRESS");
  TD_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                      ParseAddresses(given.empty() ? "127.0.0.1:7340" : given));
  TD_ASSIGN_OR_RETURN(const Credentials credentials, Credentials::From(options));
  TD_ASSIGN_OR_RETURN(const Transport transport, TransportOf(options));
  Connections connections;
  for (const std::string& each : addresses)
    connections.push_back(
        std::make_shared<Connection>(each, addresses, credentials, options.retry_for, transport));
  return Client(std::move(connections));
}

const std::shared_ptr<Connection>& Client::ConnectionOf(std::string_view name) const {
  return connections_[connections_.size() == 1 ? 0 : OwnerOf(name, connections_[0]->servers())];
}

std::string Client::address() const {
  return absl::StrJoin(connections_, ",", [](std::string* out, const auto& connection) {
    *out += connection->address();
  });
}

std::vector<Client> Client::servers() const {
  std::vector<Client> servers;
  servers.reserve(connections_.size());
  for (const auto& connection : connections_) servers.push_back(Client({connection}));
  return servers;
}

Client Client::ServerOf(std::string_view name) const { return Client({ConnectionOf(name)}); }

absl::StatusOr<RemoteTensorDict> Client::Put(std::string_view name, const TensorDict& td,
                                             const PutOptions& options) const {
  TD_ASSIGN_OR_RETURN(const v1::PutResponse response,
                      Upload(*ConnectionOf(name), &Stub::PrepareAsyncPut, Putting(name, options),
                             td, options.call));
  return Handle::ToName(ConnectionOf(name), name, response.version());
}

absl::StatusOr<Appended> Client::Append(std::string_view name, const TensorDict& td,
                                        const AppendOptions& options) const {
  return FromProto(Upload(*ConnectionOf(name), &Stub::PrepareAsyncAppend, Appending(name, options),
                          td, options.call));
}

absl::StatusOr<Appended> Client::AppendFrom(std::string_view name, const RemoteTensorDict& source,
                                            const AppendOptions& options) const {
  return FromProto(UploadFrom(*ConnectionOf(name), &Stub::PrepareAsyncAppend,
                              Appending(name, options), source, options.call));
}

absl::StatusOr<RemoteTensorDict> Client::Wait(std::string_view name,
                                              const WaitOptions& options) const {
  v1::WaitRequest request;
  request.set_name(name);
  request.set_newer_than(options.newer_than);
  request.set_min_rows(options.min_rows);
  TD_ASSIGN_OR_RETURN(const v1::WaitResponse response,
                      CallWaiting(*ConnectionOf(name), &Stub::PrepareAsyncWait, std::move(request),
                                  options.timeout, options.call));
  return Handle{ConnectionOf(name)}.ToResult(response.result());
}

RemoteTensorDict Client::operator[](std::string_view name) const {
  return Handle::ToName(ConnectionOf(name), name);
}

absl::StatusOr<bool> Client::Contains(std::string_view name, const CallOptions& call) const {
  const absl::Status status = (*this)[name].Stat(call).status();
  if (status.ok() || ReasonOf(status) == Reason::kNameNotFound) return status.ok();
  return status;
}

absl::StatusOr<std::vector<TensorDictInfo>> Client::List(const CallOptions& call) const {
  std::vector<TensorDictInfo> infos;
  for (const auto& connection : connections_) {
    v1::ListRequest request;
    do {
      TD_ASSIGN_OR_RETURN(const v1::ListResponse page,
                          CallUnary(*connection, &Stub::PrepareAsyncList, request, call));
      for (const v1::TensorDictInfo& info : page.tensordicts())
        infos.push_back(FromProto(info, *connection));
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
  }
  std::ranges::stable_sort(infos, {}, &TensorDictInfo::name);
  return infos;
}

absl::Status Client::Delete(std::string_view name, const WriteOptions& write) const {
  v1::DeleteRequest request;
  request.set_name(name);
  SetExpectedVersion(write, request);
  TD_ASSIGN_OR_RETURN(
      const v1::DeleteResponse response,
      CallUnary(*ConnectionOf(name), &Stub::PrepareAsyncDelete, request, write.call));
  if (response.weights_version() == 0) return absl::OkStatus();
  CallOptions call = write.call;
  if (Fiber::Current() != nullptr) call.stop_token = {};  // It is too late to change nothing.
  return DeleteParts(name, response.weights_version(), call);
}

absl::StatusOr<ServerStatus> Client::GetStatus(const StatusOptions& options) const {
  if (connections_.size() > 1) return HasSeveralServers();
  v1::GetStatusRequest request;
  request.set_with_holders(options.with_holders);
  TD_ASSIGN_OR_RETURN(
      const v1::GetStatusResponse response,
      CallUnary(*connections_[0], &Stub::PrepareAsyncGetStatus, request, options.call));
  return FromProto(response);
}

absl::StatusOr<ServerActivity> Client::GetActivity(const CallOptions& call) const {
  if (connections_.size() > 1) return HasSeveralServers();
  TD_ASSIGN_OR_RETURN(const v1::GetActivityResponse response,
                      CallUnary(*connections_[0], &AdminStub::PrepareAsyncGetActivity,
                                v1::GetActivityRequest(), call));
  return FromProto(response);
}

absl::Status Client::CheckHealth(const CallOptions& call) const {
  for (const auto& connection : connections_) TD_RETURN_IF_ERROR(CheckHealthOf(*connection, call));
  return absl::OkStatus();
}

absl::StatusOr<Checkpointed> Client::Checkpoint(const CallOptions& call) const {
  CallOptions patient = call;
  patient.idle_timeout = absl::InfiniteDuration();
  Checkpointed total;
  absl::Status failure;  // One server's does not keep the others from saving.
  for (const auto& connection : connections_) {
    const auto saved =
        CallUnary(*connection, &Stub::PrepareAsyncCheckpoint, v1::CheckpointRequest(), patient);
    failure.Update(WithContext(saved.status(), Escape(connection->address())));
    if (!saved.ok()) continue;
    total.name_count += saved->name_count();
    total.written_bytes += saved->written_bytes();
  }
  TD_RETURN_IF_ERROR(failure);
  return total;
}

void Client::WaitForReleases(absl::Duration timeout) const {
  const absl::Time end = absl::Now() + timeout;
  for (const auto& connection : connections_) connection->WaitForBackground(end - absl::Now());
}

absl::StatusOr<Transport> Client::FindTransport(const CallOptions& call) const {
  Transport slowest = Transport::kShared;
  for (const auto& connection : connections_) {
    TD_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane, TakeLane(*connection, call));
    slowest = std::max(slowest, lane != nullptr ? LanePool::KindOf(*lane) : Transport::kGrpc);
    if (lane != nullptr) connection->lanes().GiveBack(std::move(lane));
  }
  return slowest;
}

Traffic Client::traffic() const {
  Traffic total;
  for (const auto& connection : connections_) {
    total.sent_bytes += connection->traffic().sent_bytes;
    total.received_bytes += connection->traffic().received_bytes;
  }
  return total;
}

}  // namespace tdserve
