#pragma once

#include <memory>

#include "tdserve/client.h"
#include "tdserve/server.h"
#include "tests/support/fake_clock.h"
#include "tests/support/testing.h"

namespace tdserve {

// A real server on a free loopback port, and a client of it.
class TestServer {
 public:
  explicit TestServer(const std::string& device, ServerOptions options = {})
      : server_(Start(device, std::move(options))), client_(Client::Connect(address()).value()) {}

  absl::Status Stop() { return server_->Stop(); }

  const std::string& address() const { return server_->address(); }
  const Client& client() const { return client_; }

  RemoteTensorDict Put(const TensorDict& td, std::string_view name = "td") const {
    return client_.Put(name, td).value();
  }

  int64_t UsedBytes() const { return client_.GetStatus().value().memory.at(0).used_bytes; }
  int64_t ResultCount() const { return client_.GetStatus().value().result_count; }

 private:
  static std::unique_ptr<Server> Start(const std::string& device, ServerOptions options) {
    options.listen = "127.0.0.1:0";
    options.device = device;
    options.shutdown_grace = absl::ZeroDuration();
    return Server::Start(options).value();
  }

  std::unique_ptr<Server> server_;
  Client client_;
};

// A suite that runs against a server on each of TestDevices().
class ServerTest : public DeviceTest {
 protected:
  const TestServer& server() const { return server_; }
  const Client& client() const { return server_.client(); }
  RemoteTensorDict Put(const TensorDict& td, std::string_view name = "td") const {
    return server_.Put(td, name);
  }

 private:
  TestServer server_{GetParam()};
};

}  // namespace tdserve
