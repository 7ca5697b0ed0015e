#include "client/cpp/connection.h"

#include <cstdlib>

#include <absl/time/clock.h>
#include <grpcpp/grpcpp.h>

#include "core/base/names.h"
#include "proto/rpc/address.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

constexpr absl::Duration kBackgroundTimeout = absl::Seconds(10);

// glibc gives freed memory back to the system, to be faulted in again for the next message, until
// it has seen one large block freed; that makes a download half as slow again. Unlike mallopt, this
// leaves alone a program that has set its own thresholds.
void KeepFreedBuffers() {
  void* volatile block = std::malloc(size_t{31} << 20);
  std::free(block);
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           const Credentials& credentials) {
  KeepFreedBuffers();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs / 2);
  arguments.SetInt("grpc.http2.ping_timeout_ms", kKeepaliveMs / 2);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kKeepaliveMs / 2);  // The connect timeout.
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // By default, a server that comes back could go unnoticed for two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Or, if it comes back at another address, as a pod does, for half a minute.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // gRPC's own retries would keep, and could resend, references to the caller's tensors.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A proxy would take "localhost" for itself.
  if (IsLocalTarget(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, credentials.channel, arguments);
}

}  // namespace

// Starts a call whose outcome does not matter: a result that is not released expires.
template <typename Response, typename Request, typename Start>
void Connection::CallInBackground(Request request, const Start& start) {
  struct Pending {
    std::shared_ptr<Connection> connection;
    Request request;
    Response response;
    grpc::ClientContext context;
  };
  {
    const absl::MutexLock lock(mu_);
    ++background_calls_;
  }
  auto* pending = new Pending{shared_from_this(), std::move(request)};
  pending->context.set_deadline(absl::ToChronoTime(absl::Now() + kBackgroundTimeout));
  Authorize(pending->context);
  start(*stub().async(), &pending->context, &pending->request, &pending->response,
        [this, pending](const grpc::Status&) {
          const std::unique_ptr<Pending> finished(pending);
          const absl::MutexLock lock(mu_);
          --background_calls_;
        });
}

void Connection::WaitForBackground(absl::Duration timeout) {
  const absl::MutexLock lock(mu_);
  mu_.AwaitWithTimeout(
      absl::Condition(+[](int* calls) { return *calls == 0; }, &background_calls_), timeout);
}

Connection::Connection(std::string address, std::vector<std::string> servers,
                       const Credentials& credentials, absl::Duration retry_for,
                       Transport transport)
    : address_(std::move(address)),
      servers_(std::move(servers)),
      authorization_(credentials.authorization),
      retry_for_(retry_for),
      channel_(OpenChannel(address_, credentials)),
      stubs_(v1::TensorDictService::NewStub(channel_), v1::QueueService::NewStub(channel_),
             v1::ReplayService::NewStub(channel_), v1::AdminService::NewStub(channel_)),
      lanes_(address_, transport, credentials.uses_tls) {}

void Connection::Authorize(grpc::ClientContext& context) const {
  if (!authorization_.empty()) context.AddMetadata(kAuthorizationHeader, authorization_);
}

std::string Connection::instance_id() {
  const absl::MutexLock lock(mu_);
  return instance_id_;
}

void Connection::set_instance_id(std::string id) {
  const absl::MutexLock lock(mu_);
  instance_id_ = std::move(id);
}

Connection::Caller Connection::TakeCaller() {
  const absl::MutexLock lock(mu_);
  if (idle_callers_.empty()) return {.name = RandomId()};
  Caller caller = std::move(idle_callers_.back());
  idle_callers_.pop_back();
  return caller;
}

void Connection::ReturnCaller(Caller caller) {
  ++caller.call_number;
  const absl::MutexLock lock(mu_);
  idle_callers_.push_back(std::move(caller));
}

Connection::Lease Connection::Keep(const v1::Result& result) {
  const absl::MutexLock lock(mu_);
  kept_.insert(result.name());
  const absl::Duration ttl = std::min(shortest_ttl_, absl::Milliseconds(result.ttl_ms()));
  if (std::exchange(shortest_ttl_, ttl) != ttl || !renewal_) ScheduleRenewal();
  return {nullptr,
          [self = shared_from_this(), name = result.name()](void*) { self->Release(name); }};
}

void Connection::ScheduleRenewal() {
  renewal_ = std::make_unique<grpc::Alarm>();
  renewal_->Set(absl::ToChronoTime(absl::Now() + (shortest_ttl_ / 4)),
                [weak = weak_from_this()](bool fired) {
                  if (const std::shared_ptr<Connection> self = fired ? weak.lock() : nullptr)
                    self->Renew();
                });
}

void Connection::Renew() {
  v1::RenewRequest request;
  {
    const absl::MutexLock lock(mu_);
    if (kept_.empty()) return renewal_.reset();
    request.mutable_names()->Assign(kept_.begin(), kept_.end());
    ScheduleRenewal();
  }
  SendRenewal(std::move(request));
}

void Connection::Acknowledge(const v1::Result& result) {
  v1::RenewRequest request;
  request.add_names(result.name());
  SendRenewal(std::move(request));
}

void Connection::SendRenewal(v1::RenewRequest request) {
  CallInBackground<v1::RenewResponse>(
      std::move(request), [](auto& async, auto... arguments) { async.Renew(arguments...); });
}

void Connection::Release(const std::string& name) {
  {
    const absl::MutexLock lock(mu_);
    kept_.erase(name);
  }
  v1::ReleaseRequest request;
  request.add_names(name);
  CallInBackground<v1::ReleaseResponse>(
      std::move(request), [](auto& async, auto... arguments) { async.Release(arguments...); });
}

}  // namespace tdserve
