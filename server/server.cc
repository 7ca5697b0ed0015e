#include "tdserve/server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <sys/un.h>

#include "core/device.h"
#include "core/text.h"
#include "proto/transport.h"
#include "server/service.h"

namespace tdserve {
namespace {

constexpr std::string_view kUnixScheme = "unix:";
constexpr absl::Duration kSweepInterval = absl::Milliseconds(250);

int64_t DefaultBudget(c10::Device device) {
  return device.is_cpu() ? MemoryOf(device) / 2 : MemoryOf(device) / 5 * 4;
}

// gRPC unlinks the socket that it is asked to bind, even from under a live server.
bool UnixSocketIsLive(std::string_view listen) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (!absl::ConsumePrefix(&listen, kUnixScheme) || listen.size() >= sizeof(address.sun_path))
    return false;
  listen.copy(address.sun_path, listen.size());
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const bool live =
      connect(probe, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
  close(probe);
  return live;
}

}  // namespace

absl::Status ServerOptions::Validate() const {
  const size_t colon = listen.rfind(':');
  uint32_t port = 0;
  if (!listen.starts_with(kUnixScheme) &&
      (colon == 0 || colon == std::string::npos ||
       !absl::SimpleAtoi(listen.substr(colon + 1), &port) || port > 65535)) {
    return Error(Reason::kInvalidValue, "cannot listen on ", Quote(listen),
                 ": expected HOST:PORT or unix:PATH");
  }
  if (max_bytes < 0 || workers < 0 || workers > 4096 || max_queued_calls < 1) {
    return Error(Reason::kInvalidValue,
                 "max_bytes must not be negative, workers must be from 0 to 4096, and "
                 "max_queued_calls must be positive");
  }
  if (result_ttl < absl::Milliseconds(100) || result_ttl > absl::Hours(24 * 365)) {
    return Error(Reason::kInvalidValue, "result_ttl must be from 100ms to a year");
  }
  return absl::OkStatus();
}

class Server::Impl {
 public:
  Impl(const ServerOptions& options, c10::Device device)
      : device_(device),
        shutdown_grace_(options.shutdown_grace),
        max_bytes_(options.max_bytes > 0 ? options.max_bytes : DefaultBudget(device)),
        budget_(device.is_cpu() ? max_bytes_ : DefaultBudget(c10::kCPU), max_bytes_),
        store_({.result_ttl = options.result_ttl, .clock = options.clock}),
        outcomes_(kOutcomeWindow, options.clock ? options.clock : absl::Now),
        handlers_(store_, budget_, device),
        workers_(options.workers > 0
                     ? options.workers
                     : std::max(4, static_cast<int>(std::thread::hardware_concurrency())),
                 options.max_queued_calls),
        service_(MakeService({handlers_, store_, outcomes_, workers_, budget_})),
        sweeper_([this] {
          while (!stopping_.WaitForNotificationWithTimeout(kSweepInterval)) {
            store_.RemoveExpired();
            outcomes_.RemoveExpired();
          }
        }) {}

  ~Impl() {
    stopping_.Notify();
    if (!server_) return;
    server_->GetHealthCheckService()->Shutdown();
    server_->Shutdown(absl::ToChronoTime(absl::Now() + shutdown_grace_));
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  absl::Status Listen(const std::string& listen) {
    [[maybe_unused]] static const bool standard_services = [] {
      grpc::EnableDefaultHealthCheckService(true);
      grpc::reflection::InitProtoReflectionServerBuilderPlugin();
      return true;
    }();
    int port = 0;
    grpc::ServerBuilder builder;
    builder.AddListeningPort(listen, grpc::InsecureServerCredentials(), &port);
    builder.RegisterService(service_.get());
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    // Otherwise two servers could share a port, each holding some of the names.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 6 * kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kKeepaliveMs / 2);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    if (!UnixSocketIsLive(listen)) server_ = builder.BuildAndStart();
    if (!server_) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", Escape(listen),
                       ": it is in use, or not an address of this machine"));
    }
    server_->GetHealthCheckService()->SetServingStatus("tdserve.v1.TensorDictService", true);
    address_ = listen.starts_with(kUnixScheme)
                   ? listen
                   : absl::StrCat(listen.substr(0, listen.rfind(':') + 1), port);
    return absl::OkStatus();
  }

 private:
  friend class Server;

  const c10::Device device_;
  const absl::Duration shutdown_grace_;
  const int64_t max_bytes_;
  std::string address_;
  MemoryBudget budget_;
  Store store_;
  Outcomes outcomes_;
  Handlers handlers_;
  WorkerPool workers_;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  absl::Notification stopping_;
  std::jthread sweeper_;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  TD_RETURN_IF_ERROR(options.Validate());
  TD_ASSIGN_OR_RETURN(const c10::Device device, OpenDevice(options.device));
  return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<Server>> {
    auto impl = std::make_unique<Impl>(options, device);
    TD_RETURN_IF_ERROR(impl->Listen(options.listen));
    return std::unique_ptr<Server>(new Server(std::move(impl)));
  });
}

Server::Server(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Server::~Server() = default;

const std::string& Server::address() const { return impl_->address_; }
c10::Device Server::device() const { return impl_->device_; }
int64_t Server::max_bytes() const { return impl_->max_bytes_; }

}  // namespace tdserve
