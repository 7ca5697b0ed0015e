#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <c10/core/Device.h>

namespace tdserve {

struct ServerOptions {
  // HOST:PORT, where port 0 picks a free one, or unix:PATH.
  std::string listen = "127.0.0.1:7340";
  // "auto", "cpu" or an accelerator such as "cuda:0".
  std::string device = "auto";
  // The memory budget of the device. 0 means four fifths of an accelerator's memory, or half of the
  // machine's or the container's for the CPU.
  int64_t max_bytes = 0;
  // Threads that run calls. 0 means one per core, and at least 4.
  int workers = 0;
  // With this many calls waiting for a worker, new ones are refused with UNAVAILABLE.
  int max_queued_calls = 4096;
  // How long a result outlives the last use or renewal.
  absl::Duration result_ttl = absl::Minutes(1);
  // How long calls under way get to finish when the server stops.
  absl::Duration shutdown_grace = absl::Seconds(5);
  // For expiry; the system's if empty.
  std::function<absl::Time()> clock;

  absl::Status Validate() const;
};

// A running tdserve, with the standard health and reflection services. It can be embedded:
//
//   auto server = tdserve::Server::Start({.listen = "127.0.0.1:0"});
//   auto client = tdserve::Client::Connect((*server)->address());
//
// Destroying it stops it: new calls are refused, and those under way get `shutdown_grace`.
class Server {
 public:
  // kInvalidValue for bad options or an absent device; UNAVAILABLE if it cannot listen.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options = {});

  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  // Where it listens, with the port that was picked.
  const std::string& address() const;
  c10::Device device() const;
  int64_t max_bytes() const;

 private:
  class Impl;
  explicit Server(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tdserve
