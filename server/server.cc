#include "tdserve/server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include <absl/base/call_once.h>
#include <absl/strings/strip.h>
#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <sys/un.h>

#include "core/base/text.h"
#include "core/device/device.h"
#include "core/memory/host_memory.h"
#include "proto/rpc/address.h"
#include "proto/rpc/transport.h"
#include "server/handlers/redo.h"
#include "server/lanes/lane_server.h"
#include "server/monitoring/device_watch.h"
#include "server/rpc/service.h"
#include "server/rpc/stream_watch.h"

namespace tdserve {
namespace {

constexpr std::array kServiceNames = {"tdserve.v1.TensorDictService", "tdserve.v1.QueueService",
                                      "tdserve.v1.ReplayService", "tdserve.v1.AdminService"};
constexpr absl::Duration kKeepFreedMemoryFor = absl::Seconds(5);
constexpr absl::Duration kSweepInterval = absl::Milliseconds(250);
// Two, so that freeing a large result does not hold up a renewal.
constexpr int kUpkeepThreads = 2;
// What stopping may take beyond the calls' grace, once the device has failed.
constexpr absl::Duration kFailedStopTime = absl::Seconds(2);

MemoryBudget BudgetFor(const Limits& limits, c10::Device device) {
  const auto or_default = [](int64_t given, int64_t fallback) {
    return given > 0 ? given : fallback;
  };
  const int64_t host = MemoryOf(c10::kCPU);
  const int64_t metadata = or_default(limits.max_metadata_bytes, host / 4);
  if (device.is_cpu()) return {or_default(limits.max_bytes, host / 2), 0, metadata};
  return {or_default(limits.max_host_bytes, host / 2),
          or_default(limits.max_bytes, MemoryOf(device) / 5 * 4), metadata};
}

std::string WithPort(const std::string& address, int port) {
  return address.starts_with(kUnixScheme)
             ? address
             : absl::StrCat(address.substr(0, address.rfind(':') + 1), port);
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

// A gRPC server with the standard services, and with `services`.
struct Listener {
  absl::Status Start(const std::string& listen,
                     std::shared_ptr<grpc::ServerCredentials> credentials,
                     absl::Span<grpc::Service* const> services) {
    [[maybe_unused]] static const bool standard_services = [] {
      grpc::EnableDefaultHealthCheckService(true);
      grpc::reflection::InitProtoReflectionServerBuilderPlugin();
      return true;
    }();
    int port = 0;
    grpc::ServerBuilder builder;
    builder.AddListeningPort(listen, std::move(credentials), &port);
    for (grpc::Service* service : services) builder.RegisterService(service);
    if (!services.empty()) builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    // Otherwise two servers could share a port, each holding some of the names.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 6 * kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kKeepaliveMs / 2);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    if (!UnixSocketIsLive(listen)) server = builder.BuildAndStart();
    if (!server) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", Escape(listen),
                       ": it is in use, or not an address of this machine"));
    }
    for (const char* name : kServiceNames)
      server->GetHealthCheckService()->SetServingStatus(name, true);
    address = WithPort(listen, port);
    return absl::OkStatus();
  }

  void ReportNotServing() const {
    if (server) server->GetHealthCheckService()->Shutdown();
  }

  void Stop(absl::Duration grace) {
    if (server) server->Shutdown(absl::ToChronoTime(absl::Now() + grace));
    server.reset();
  }

  std::unique_ptr<grpc::Server> server;
  std::string address;
};

}  // namespace

class Server::Impl {
 public:
  Impl(const ServerOptions& options, c10::Device device, Gate gate)
      : options_(options),
        device_(device),
        gate_(std::move(gate)),
        budget_(BudgetFor(options.limits, device)),
        log_(options.log),
        store_({.result_ttl = options.result_ttl, .clock = options.clock}),
        outcomes_(kOutcomeWindow, [this] { return store_.Now(); }),
        checkpointer_(store_, log_),
        monitor_(store_, budget_, device, quotas_, checkpointer_),
        metrics_(monitor_),
        context_{store_, budget_, device, monitor_, checkpointer_, tickets_, outcomes_, metrics_},
        runtime_{context_,      store_,   outcomes_, workers_,       upkeep_,
                 write_queues_, streams_, quotas_,   log_,           saw_internal_error_,
                 gate_,         metrics_, budget_,   options_.limits},
        services_(Services::Make(runtime_)),
        workers_(CountWorkers(options.workers), options.limits.max_queued_calls),
        upkeep_(kUpkeepThreads, options.limits.max_queued_calls),
        watch_({.device = device,
                .timeout = options.device_timeout,
                .clock = [this] { return store_.Now(); },
                .is_suspect = [this] { return DeviceIsSuspect(); },
                .on_failure = [this](const absl::Status& cause) { OnDeviceFailure(cause); }}) {}

  ~Impl() { Stop().IgnoreError(); }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  absl::Status Start() {
    log_.Write("tdserve ", TDSERVE_VERSION, " is using device ", device_.str(),
               " with a budget of ", FormatBytes(budget_.max_bytes(device_)));
    if (options_.device == "auto" && device_.is_cpu()) {
      log_.Write(MachineHasAccelerator() ? "warning: " : "",
                 "no GPU is used: ", FindAccelerator().status().message());
    }
    if (!options_.data_dir.empty()) TD_RETURN_IF_ERROR(Restore());
    if (const absl::Status room = budget_.CheckWithinWriteShare(device_); !room.ok())
      log_.Write("warning: writes are refused until names are deleted: ", room.message());
    if (!options_.metrics_listen.empty()) {
      TD_ASSIGN_OR_RETURN(const int port, metrics_.Listen(options_.metrics_listen));
      metrics_address_ = WithPort(options_.metrics_listen, port);
      log_.Write("serving metrics on ", metrics_address_);
    }
    TD_RETURN_IF_ERROR(lanes_.Start(options_));
    TD_RETURN_IF_ERROR(main_.Start(options_.listen, gate_.credentials(), services_->all()));
    if (!options_.health_listen.empty()) {
      TD_RETURN_IF_ERROR(
          health_.Start(options_.health_listen, grpc::InsecureServerCredentials(), {}));
      log_.Write("serving health on ", health_.address);
    }
    if (!IsLoopback(options_.listen) && options_.tls_cert.empty())
      log_.Write("warning: without --tls-cert, data and tokens cross the network unencrypted");
    sweeper_ = std::jthread([this] {
      while (!stopping_.WaitForNotificationWithTimeout(kSweepInterval)) Sweep();
    });
    watch_.Start();
    return absl::OkStatus();
  }

  // Nearly every step of stopping waits for a thread that a hung device may hold, so another thread
  // takes them, and this one can give up.
  absl::Status Stop() {
    if (stopping_.HasBeenNotified()) return absl::OkStatus();
    stopping_.Notify();
    std::jthread stopper([this] {
      stop_outcome_ = StopEverything();
      stopped_.Notify();
    });
    while (watch_.failure().ok()) {
      if (stopped_.WaitForNotificationWithTimeout(kSweepInterval)) return stop_outcome_;
    }
    if (!stopped_.WaitForNotificationWithTimeout(options_.shutdown_grace + kFailedStopTime)) {
      is_abandoned_ = true;
      log_.Close();
      stopper.detach();
    }
    return watch_.failure();
  }

 private:
  friend class Server;

  absl::Status Restore() {
    const MemoryBudget::Scope scope(budget_, MemoryBudget::Use::kRestore);
    const bool is_periodic = options_.checkpoint_interval > absl::ZeroDuration();
    TD_RETURN_IF_ERROR(checkpointer_.Start(
        {.folder = options_.data_dir,
         .device = device_,
         .interval = is_periodic ? options_.checkpoint_interval : absl::InfiniteDuration(),
         .durability = options_.durability,
         .max_log_bytes = options_.max_log_bytes,
         .drop_log_from = LogPlace::Parse(options_.drop_log_from),
         .redo = std::bind_front(handlers::Redo, std::cref(context_))}));
    Journal* journal = checkpointer_.journal();
    if (journal == nullptr) return absl::OkStatus();
    context_.instance_id.replace(0, checkpointer_.lineage().size(), checkpointer_.lineage());
    const v1::KeptReplies kept = journal->replies.List(store_.Now());
    for (const KeptReplies::Reply& reply : kept.replies()) {
      std::optional<Outcomes::Caller> caller;
      if (reply.has_caller()) caller = {reply.caller().name_hash(), reply.caller().call_number()};
      outcomes_.Restore(reply.request_id(), reply.response(), caller);
    }
    return absl::OkStatus();
  }

  absl::Status StopEverything() {
    const bool was_serving = main_.server != nullptr;
    ReportNotServing();
    const absl::Time deadline = absl::Now() + options_.shutdown_grace;
    lanes_.RefuseCalls();
    main_.Stop(options_.shutdown_grace);
    lanes_.Stop(deadline);
    if (sweeper_.joinable()) sweeper_.join();
    // What a failed device gives back cannot be trusted to replace a good checkpoint.
    absl::Status status = checkpointer_.Stop(/*save=*/was_serving && watch_.failure().ok());
    health_.Stop(absl::ZeroDuration());
    watch_.Stop();
    status.Update(watch_.failure());
    return status;
  }

  // Only once, because the watch may ask for it while the listeners are being destroyed.
  void ReportNotServing() {
    absl::call_once(reported_not_serving_, [this] {
      main_.ReportNotServing();
      health_.ReportNotServing();
    });
  }

  bool DeviceIsSuspect() {
    const std::optional<Checkpointer::State> checkpoint = checkpointer_.state();
    return saw_internal_error_.exchange(false) || (checkpoint && !checkpoint->outcome.ok());
  }

  void OnDeviceFailure(const absl::Status& cause) {
    ReportNotServing();
    if (options_.on_device_failure) options_.on_device_failure(cause);
  }

  void Sweep() {
    store_.RemoveExpired();
    for (const auto& [name, version] : store_.ListQueues()) {
      if (!version.queue->AskToTend(store_.Now())) continue;
      workers_.Post([this, name] {
        write_queues_.Run(name, [this, name] { handlers::TendQueue(context_, name); });
      });
    }
    outcomes_.RemoveExpired();
    TrimHostMemory(kKeepFreedMemoryFor);
    streams_.Sweep(store_.Now(), options_.limits.idle_timeout);
  }

  const ServerOptions options_;
  const c10::Device device_;
  const Gate gate_;
  MemoryBudget budget_;
  Log log_;
  Store store_;
  Outcomes outcomes_;
  Quotas quotas_;
  LaneTickets tickets_;
  StreamWatch streams_;
  Checkpointer checkpointer_;
  Monitor monitor_;
  Metrics metrics_;
  handlers::Context context_;
  std::atomic<bool> saw_internal_error_ = false;
  const Runtime runtime_;
  std::unique_ptr<Services> services_;
  WriteQueues write_queues_{workers_, &store_.waitlists()};
  // The pools come after all that their tasks use.
  WorkerPool workers_;
  WorkerPool upkeep_;
  LaneServer lanes_{runtime_};
  Listener main_;
  Listener health_;
  std::string metrics_address_;
  absl::once_flag reported_not_serving_;
  absl::Notification stopping_;
  absl::Status stop_outcome_;  // Written before `stopped_` is notified.
  absl::Notification stopped_;
  bool is_abandoned_ = false;  // Whether threads that a hung device holds still use all this.
  std::jthread sweeper_;
  DeviceWatch watch_;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  TD_RETURN_IF_ERROR(options.Validate());
  TD_ASSIGN_OR_RETURN(Gate gate, Gate::Create(options));
  TD_ASSIGN_OR_RETURN(const c10::Device device, OpenDevice(options.device));
  return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<Server>> {
    auto impl = std::make_unique<Impl>(options, device, std::move(gate));
    TD_RETURN_IF_ERROR(impl->Start());
    return std::unique_ptr<Server>(new Server(std::move(impl)));
  });
}

Server::Server(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Server::~Server() {
  impl_->Stop().IgnoreError();
  if (impl_->is_abandoned_) std::ignore = impl_.release();
}

absl::Status Server::Stop() { return impl_->Stop(); }

const std::string& Server::address() const { return impl_->main_.address; }
const std::string& Server::health_address() const { return impl_->health_.address; }
const std::string& Server::metrics_address() const { return impl_->metrics_address_; }
c10::Device Server::device() const { return impl_->device_; }

}  // namespace tdserve
