#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <c10/core/Device.h>

#include "tdserve/limits.h"

namespace tdserve {

// The configuration of a Server. Every field but the callbacks is also a flag of the tdserve
// program: health_listen is --health-listen. docs/server.md lists the flags.
struct ServerOptions {
  // The address to serve on: HOST:PORT, where port 0 picks a free port, or unix:PATH.
  std::string listen = "127.0.0.1:7340";
  // If set, the health and reflection services are also served on this address, without TLS. It is
  // for probes that cannot use TLS.
  std::string health_listen;
  // If set, Prometheus metrics are served over HTTP on this HOST:PORT.
  std::string metrics_listen;

  // Where tensors are stored: "auto", "cpu" or an accelerator such as "cuda:0". See OpenDevice.
  std::string device = "auto";
  Limits limits;
  // The number of threads that run calls, at most 4096. 0 means one per core, and at least 4.
  int workers = 0;
  // A result, such as a part of SplitKeys, is removed once it has been neither used nor renewed for
  // this long. The SDKs renew the results that they hold, so this frees those of clients that have
  // died. From 100 milliseconds to a year.
  absl::Duration result_ttl = absl::Minutes(1);
  // How long calls under way get to finish when the server stops.
  absl::Duration shutdown_grace = absl::Seconds(5);

  // The paths of PEM files with the server's certificate chain and its unencrypted private key. Set
  // both to serve TLS.
  std::string tls_cert;
  std::string tls_key;
  // The path of a PEM file of certificate authorities. If set, every caller needs a client
  // certificate that one of them has signed. Requires TLS.
  std::string tls_client_ca;
  // The path of a file whose lines are "read-write TOKEN" or "read-only TOKEN". If set, every
  // caller needs one of those tokens. See docs/access.md.
  std::string auth_tokens;
  // Allows `listen` to be an address other than loopback or a Unix socket even though neither
  // `auth_tokens` nor `tls_client_ca` is set. Anyone who can reach it can then read and write.
  bool insecure = false;

  // The folder for checkpoints. If set, Start restores the stored names from it, and the server
  // saves them to it periodically, on Client::Checkpoint and on Stop.
  std::string data_dir;
  // The time from the end of one checkpoint to the start of the next. 0 turns periodic ones off.
  absl::Duration checkpoint_interval = absl::Minutes(5);

  // Receives each line of the log, without a line feed. It is called from various threads, but
  // never from two at once. If empty, nothing is logged.
  std::function<void(std::string_view line)> log;
  // Called at most once, from one of the server's threads, if the accelerator fails permanently or
  // hangs. The health service already reports NOT_SERVING by then. The callback must not stop or
  // destroy the server, because that waits for this thread; have another thread do it.
  std::function<void(const absl::Status& cause)> on_device_failure;
  // Replaces the system clock, for tests of expiry and idle streams. It is called from many threads
  // at once.
  std::function<absl::Time()> clock;

  // An accelerator that does not respond for this long counts as failed. At least one second.
  absl::Duration device_timeout = absl::Seconds(30);

  // Where direct lanes connect: HOST:PORT, "off", or "auto" for a free port on the host of
  // `listen`. They are not encrypted, so with TLS "auto" means "off", and an address is refused.
  std::string direct_listen = "auto";
  // Where shared lanes connect: unix:PATH, "off", or "auto" for a random name in the abstract
  // namespace, which reaches the processes of this network namespace.
  std::string shared_listen = "auto";
  // The memory that shared lanes may have, at 4 MiB each. Further ones send through their sockets.
  int64_t max_shared_bytes = int64_t{512} << 20;

  // What a crash may lose; see docs/durability.md. With "checkpoint", the writes since the last
  // one. With "log", each write goes to a write-ahead log that is synced twice a second.
  // With "sync", its reply also waits for that. Both need `data_dir`.
  std::string durability = "checkpoint";
  // A checkpoint starts when the log has half this size, and writes wait for it at the full size.
  // At least 1 MiB.
  int64_t max_log_bytes = int64_t{1} << 30;
  // A place in a damaged log, as the error of Start gives it. The writes from there on are dropped.
  std::string drop_log_from;

  // Fails with kInvalidValue, naming the flag, if a field is out of range or the fields contradict
  // each other. It opens no file, port or device. Server::Start calls it.
  absl::Status Validate() const;
};

// A tdserve server that runs inside this process, on threads of its own. It also serves gRPC's
// standard health and reflection services. The tdserve program is a thin wrapper around it.
//
//   auto server = tdserve::Server::Start({.listen = "127.0.0.1:0"});
//   if (!server.ok()) return server.status();
//   auto client = tdserve::Client::Connect((*server)->address());
//
// A Server serves from the moment that Start returns until it is stopped, and cannot be started
// again. Any thread may call the const methods. Only one thread at a time may call Stop.
class Server {
 public:
  // Opens the device, restores the checkpoint if there is one, and starts listening.
  //
  // Fails with kInvalidValue if the options are invalid or the device is absent, and with
  // UNAVAILABLE if it cannot listen on an address. If a token file, a PEM file or the data folder
  // cannot be used, the message names the file.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options = {});

  // Calls Stop and ignores its status. Call Stop first to learn whether the checkpoint was saved.
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  // Refuses new calls, gives those under way `shutdown_grace` to finish, and then saves a last
  // checkpoint if there is a data folder. Fails with kCheckpointFailed if that cannot be saved. If
  // the device has failed, it saves no checkpoint and returns the device's error. Later calls do
  // nothing and return OK.
  //
  // A thread that is blocked on a hung device cannot be ended. In that case Stop returns after at
  // most about `device_timeout`, `shutdown_grace` and two more seconds. It leaves such threads
  // running and the server's memory allocated, so the caller should end the process with _Exit.
  absl::Status Stop();

  // The addresses that the server listens on, with the port that was picked in place of a port 0.
  // The health and metrics addresses are empty unless their options were set.
  const std::string& address() const;
  const std::string& health_address() const;
  const std::string& metrics_address() const;

  // The device that `ServerOptions::device` resolved to.
  c10::Device device() const;

 private:
  class Impl;
  explicit Server(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tdserve
