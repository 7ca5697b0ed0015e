#include "tests/support/cutting_proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <random>
#include <vector>

namespace tdserve {

CuttingProxy::CuttingProxy(const std::string& address, std::string target, uint32_t seed)
    : listener_(Listen(address).value()),
      target_(std::move(target)),
      acceptor_([this, seed] { Accept(seed); }) {}

CuttingProxy::~CuttingProxy() {
  stopping_ = true;
  shutdown(listener_.get(), SHUT_RDWR);
  acceptor_.join();
}

void CuttingProxy::Accept(uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<std::jthread> relays;
  while (Descriptor client{accept(listener_.get(), nullptr, nullptr)}) {
    relays.emplace_back([this, client = std::move(client),
                         reads = std::uniform_int_distribution(6, 60)(random)]() mutable {
      Relay(std::exchange(client, {}), reads);
    });
  }
}

void CuttingProxy::Relay(const Descriptor& client, int reads_left) {
  const Descriptor server = Dial(target_, absl::Minutes(1)).value_or(Descriptor());
  std::array<pollfd, 2> ends = {
      {{.fd = client.get(), .events = POLLIN}, {.fd = server.get(), .events = POLLIN}}};
  const int on = 1;
  for (const pollfd& end : ends) setsockopt(end.fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  std::vector<char> bytes(1 << 16);
  for (bool open = static_cast<bool>(server); open && !stopping_;) {
    if (poll(ends.data(), ends.size(), 20) <= 0) continue;
    const int from = ends[0].revents != 0 ? 0 : 1;
    // A shared lane's memory is passed on with its greeting.
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
    iovec data{bytes.data(), bytes.size()};
    msghdr message{.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
    const ssize_t count = recvmsg(ends.at(from).fd, &message, 0);
    if (count <= 0) return;
    int number = -1;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&message))
      std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
    const Descriptor memory(number);
    if (--reads_left == 0) ++cuts_;
    data.iov_len = count;
    open = reads_left > 0 && sendmsg(ends.at(1 - from).fd, &message, MSG_NOSIGNAL) == count;
  }
}

}  // namespace tdserve
