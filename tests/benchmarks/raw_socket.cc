#include "tests/benchmarks/raw_socket.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <iostream>

#include "core/memory/memory.h"

namespace tdserve::bench {
namespace {

// A connection begins with the most bytes that each system call is to move. A request is the length
// of the bytes that follow, or 0 to ask for the last ones back. It fills a cache line, since the
// kernel's copies are slower when the bytes lie just off one.
struct Head {
  int64_t size = 0;
  std::array<char, 56> unused{};
};

void Send(int socket, const void* data, size_t size, size_t piece = SIZE_MAX) {
  for (size_t done = 0; done < size;) {
    const ssize_t count =
        send(socket, static_cast<const char*>(data) + done, std::min(size - done, piece), 0);
    Require(count > 0, "send");
    done += count;
  }
}

void Receive(int socket, void* data, size_t size, size_t piece = SIZE_MAX) {
  for (size_t done = 0; done < size;) {
    const ssize_t count =
        recv(socket, static_cast<char*>(data) + done, std::min(size - done, piece), MSG_WAITALL);
    Require(count > 0, "recv");
    done += count;
  }
}

void SendTensor(int socket, const at::Tensor& bytes, size_t piece) {
  const Head head{bytes.defined() ? bytes.numel() : 0};
  Send(socket, &head, sizeof(head));
  if (head.size > 0) Send(socket, bytes.const_data_ptr(), head.size, piece);
}

at::Tensor ReceiveTensor(int socket, size_t piece) {
  Head head;
  Receive(socket, &head, sizeof(head));
  at::Tensor bytes = Allocate({head.size}, at::kByte, at::kCPU).value();
  Receive(socket, bytes.mutable_data_ptr(), head.size, piece);
  return bytes;
}

int NewSocket() {
  const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  Require(setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0, "socket");
  return descriptor;
}

sockaddr_in OnServerHost(uint16_t port) {
  return {.sin_family = AF_INET,
          .sin_port = htons(port),
          .sin_addr = {inet_addr(ServerHost().c_str())}};
}

}  // namespace

void RawSocket::Serve() {
  const int listener = NewSocket();
  sockaddr_in address = OnServerHost(0);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  Require(bind(listener, generic, length) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, generic, &length) == 0,
          "listen");
  std::cout << "listening on " << ntohs(address.sin_port) << '\n' << std::flush;
  const int connection = accept(listener, nullptr, nullptr);
  Head first;
  Receive(connection, &first, sizeof(first));
  const size_t piece = first.size;
  at::Tensor stored;
  for (char next = 0; recv(connection, &next, 1, MSG_PEEK) == 1;) {
    const at::Tensor received = ReceiveTensor(connection, piece);
    if (received.numel() > 0) stored = received;
    SendTensor(connection, received.numel() > 0 ? at::Tensor() : stored, piece);
  }
}

RawSocket::RawSocket(size_t piece_bytes)
    : peer_({ThisProgram(), std::string(kServeFlag)}),
      socket_(NewSocket()),
      piece_bytes_(piece_bytes) {
  const sockaddr_in address = OnServerHost(std::stoi(peer_.address()));
  Require(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0,
          "connect");
  const Head first{static_cast<int64_t>(piece_bytes)};
  Send(socket_, &first, sizeof(first));
}

RawSocket::~RawSocket() { close(socket_); }

void RawSocket::Put(const at::Tensor& bytes) const {
  SendTensor(socket_, bytes, piece_bytes_);
  ReceiveTensor(socket_, piece_bytes_);
}

at::Tensor RawSocket::Get() const {
  SendTensor(socket_, {}, piece_bytes_);
  return ReceiveTensor(socket_, piece_bytes_);
}

}  // namespace tdserve::bench
