#include "tests/benchmarks/raw_socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <iostream>

#include "core/memory/memory.h"

namespace tdserve::bench {
namespace {

// A request is the length of the bytes that follow, or 0 to ask for the last ones back.

void Send(int socket, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = send(socket, static_cast<const char*>(data) + done, size - done, 0);
    Require(count > 0, "send");
    done += count;
  }
}

void Receive(int socket, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = recv(socket, static_cast<char*>(data) + done, size - done, MSG_WAITALL);
    Require(count > 0, "recv");
    done += count;
  }
}

void SendTensor(int socket, const at::Tensor& bytes) {
  const int64_t size = bytes.defined() ? bytes.numel() : 0;
  Send(socket, &size, sizeof(size));
  if (size > 0) Send(socket, bytes.const_data_ptr(), size);
}

at::Tensor ReceiveTensor(int socket) {
  int64_t size = 0;
  Receive(socket, &size, sizeof(size));
  at::Tensor bytes = Allocate({size}, at::kByte, at::kCPU).value();
  Receive(socket, bytes.mutable_data_ptr(), size);
  return bytes;
}

int NewSocket() {
  const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  Require(setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0, "socket");
  return descriptor;
}

sockaddr_in Loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

}  // namespace

void RawSocket::Serve() {
  const int listener = NewSocket();
  sockaddr_in address = Loopback(0);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  Require(bind(listener, generic, length) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, generic, &length) == 0,
          "listen");
  std::cout << "listening on " << ntohs(address.sin_port) << '\n' << std::flush;
  const int connection = accept(listener, nullptr, nullptr);
  at::Tensor stored;
  for (char next = 0; recv(connection, &next, 1, MSG_PEEK) == 1;) {
    const at::Tensor received = ReceiveTensor(connection);
    if (received.numel() > 0) stored = received;
    SendTensor(connection, received.numel() > 0 ? at::Tensor() : stored);
  }
}

RawSocket::RawSocket() : peer_({"/proc/self/exe", std::string(kServeFlag)}), socket_(NewSocket()) {
  const sockaddr_in address = Loopback(std::stoi(peer_.address()));
  Require(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0,
          "connect");
}

RawSocket::~RawSocket() { close(socket_); }

void RawSocket::Put(const at::Tensor& bytes) const {
  SendTensor(socket_, bytes);
  ReceiveTensor(socket_);
}

at::Tensor RawSocket::Get() const {
  SendTensor(socket_, {});
  return ReceiveTensor(socket_);
}

}  // namespace tdserve::bench
