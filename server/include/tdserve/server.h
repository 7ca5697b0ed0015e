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

// Each field but the callbacks is a flag of the program, as docs/server.md lists them.
struct ServerOptions {
  // HOST:PORT, where port 0 picks a free one, or unix:PATH.
  std::string listen = "127.0.0.1:7340";
  // If set, the health service is also here, without TLS, for probes that cannot use it.
  std::string health_listen;
  // If set, Prometheus metrics are served over HTTP on this HOST:PORT.
  std::string metrics_listen;

  // "auto", "cpu" or an accelerator such as "cuda:0".
  std::string device = "auto";
  Limits limits;
  // Threads that run calls. 0 means one per core, and at least 4.
  int workers = 0;
  // How long a result outlives the last use or renewal.
  absl::Duration result_ttl = absl::Minutes(1);
  // How long calls under way get to finish when the server stops.
  absl::Duration shutdown_grace = absl::Seconds(5);

  // PEM files. With the first two the server speaks TLS; with the third, callers need a certificate
  // that it has signed.
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  // A file of lines "read-write TOKEN" and "read-only TOKEN", of which callers need one.
  std::string auth_tokens;
  // Allows listening beyond loopback with neither tokens nor client certificates.
  bool insecure = false;

  // If set, names are restored from this folder, and saved to it at intervals, on request and on
  // Stop.
  std::string data_dir;
  // From the end of one checkpoint to the start of the next; 0 means only on request and on Stop.
  absl::Duration checkpoint_interval = absl::Minutes(5);

  // Gets each line of the log, from one thread at a time.
  std::function<void(std::string_view line)> log;
  // Called once, from a thread of the server, if the device fails for good or hangs. Health is
  // NOT_SERVING by then. It must not stop the server itself.
  std::function<void(const absl::Status& cause)> on_device_failure;
  // For expiry and idle streams; the system's if empty.
  std::function<absl::Time()> clock;

  // How long an accelerator may hang before it has failed. At least a second.
  absl::Duration device_timeout = absl::Seconds(30);

  absl::Status Validate() const;
};

// A running tdserve, with the standard health and reflection services. It can be embedded:
//
//   auto server = tdserve::Server::Start({.listen = "127.0.0.1:0"});
//   auto client = tdserve::Client::Connect((*server)->address());
class Server {
 public:
  // kInvalidValue for bad options or an absent device; UNAVAILABLE if it cannot listen. A file that
  // cannot be used, in the data folder or elsewhere, is named.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options = {});

  // Stops it, if that has not been done.
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  // Refuses new calls, gives those under way `shutdown_grace`, and saves a last checkpoint. Fails
  // if that does, or if the device has. Not thread-safe.
  //
  // Threads that a hung device holds cannot be ended. After `device_timeout` and the grace this
  // returns without them, and the server's memory is never freed: end the process, with _Exit.
  absl::Status Stop();

  // Where it listens, with the ports that were picked. Empty for what is off.
  const std::string& address() const;
  const std::string& health_address() const;
  const std::string& metrics_address() const;

  c10::Device device() const;

 private:
  class Impl;
  explicit Server(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tdserve
