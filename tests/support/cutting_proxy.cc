#include "tests/support/cutting_proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <random>
#include <vector>

#include <gtest/gtest.h>

namespace tdserve {
namespace {

sockaddr_in Loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

}  // namespace

CuttingProxy::CuttingProxy(const std::string& server_address, uint32_t seed)
    : listener_(socket(AF_INET, SOCK_STREAM, 0)),
      server_port_(std::stoi(server_address.substr(server_address.rfind(':') + 1))) {
  sockaddr_in address = Loopback(0);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  EXPECT_TRUE(bind(listener_, generic, length) == 0 && listen(listener_, 64) == 0 &&
              getsockname(listener_, generic, &length) == 0);
  address_ = "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  acceptor_ = std::thread([this, seed] { Accept(seed); });
}

CuttingProxy::~CuttingProxy() {
  stopping_ = true;
  shutdown(listener_, SHUT_RDWR);
  acceptor_.join();
  close(listener_);
}

void CuttingProxy::Accept(uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<std::jthread> relays;
  for (int client = 0; (client = accept(listener_, nullptr, nullptr)) >= 0;) {
    relays.emplace_back([this, client, reads = std::uniform_int_distribution(6, 60)(random)] {
      Relay(client, reads);
    });
  }
}

void CuttingProxy::Relay(int client, int reads_left) {
  const int server = socket(AF_INET, SOCK_STREAM, 0);
  const sockaddr_in address = Loopback(server_port_);
  bool open = connect(server, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
  std::array<pollfd, 2> ends = {
      {{.fd = client, .events = POLLIN}, {.fd = server, .events = POLLIN}}};
  const int on = 1;
  for (const pollfd& end : ends) setsockopt(end.fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  std::vector<char> bytes(1 << 16);
  while (open && !stopping_) {
    if (poll(ends.data(), ends.size(), 20) <= 0) continue;
    const bool from_client = ends[0].revents != 0;
    const ssize_t count = recv(from_client ? client : server, bytes.data(), bytes.size(), 0);
    if (count > 0 && --reads_left == 0) ++cuts_;
    open = count > 0 && reads_left > 0 &&
           send(from_client ? server : client, bytes.data(), count, MSG_NOSIGNAL) == count;
  }
  close(client);
  close(server);
}

}  // namespace tdserve
