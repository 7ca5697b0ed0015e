#include "proto/lane/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <memory>
#include <system_error>

#include <absl/functional/function_ref.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <netdb.h>
#include <sys/un.h>

#include "core/base/text.h"
#include "proto/rpc/address.h"

namespace tdserve {
namespace {

using Attach = absl::FunctionRef<bool(int socket, const sockaddr* address, socklen_t length)>;

absl::StatusOr<Descriptor> Open(const std::string& address, Attach attach) {
  const auto attempt = [&](const sockaddr* target, socklen_t length) -> absl::StatusOr<Descriptor> {
    Descriptor opened(socket(target->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (opened && attach(opened.get(), target, length)) return opened;
    return SocketError(Escape(address));
  };
  if (std::string_view path = address; absl::ConsumePrefix(&path, kUnixScheme)) {
    sockaddr_un target{.sun_family = AF_UNIX};
    if (path.size() >= sizeof(target.sun_path))
      return absl::UnavailableError(Escape(address) + ": the path is too long");
    path.copy(target.sun_path, path.size());
    if (path.starts_with('@')) target.sun_path[0] = '\0';
    return attempt(reinterpret_cast<sockaddr*>(&target),
                   offsetof(sockaddr_un, sun_path) + path.size());
  }
  const size_t colon = address.rfind(':');
  const std::string host(
      absl::StripSuffix(absl::StripPrefix(std::string_view(address).substr(0, colon), "["), "]"));
  const addrinfo wanted{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), address.c_str() + colon + 1, &wanted, &first);
      error != 0)
    return absl::UnavailableError(absl::StrCat(Escape(address), ": ", gai_strerror(error)));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> all(first, freeaddrinfo);
  absl::StatusOr<Descriptor> opened;
  for (const addrinfo* next = first; next != nullptr && !opened.ok(); next = next->ai_next)
    opened = attempt(next->ai_addr, next->ai_addrlen);
  return opened;
}

// The host and the port, or nothing for a Unix socket.
std::pair<std::string, int> EndOf(const Descriptor& socket, decltype(&getsockname) ask) {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> service{};
  int port = 0;
  const bool is_known = ask(socket.get(), address, &length) == 0 && address->sa_family != AF_UNIX &&
                        getnameinfo(address, length, host.data(), host.size(), service.data(),
                                    service.size(), NI_NUMERICHOST | NI_NUMERICSERV) == 0 &&
                        absl::SimpleAtoi(service.data(), &port);
  return {is_known ? host.data() : "", port};
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

absl::Status SocketError(std::string_view doing) {
  return absl::UnavailableError(absl::StrCat(doing, ": ", std::generic_category().message(errno)));
}

absl::StatusOr<Descriptor> Listen(const std::string& address) {
  return Open(address, [](int socket, const sockaddr* target, socklen_t length) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    return bind(socket, target, length) == 0 && listen(socket, SOMAXCONN) == 0;
  });
}

absl::StatusOr<Descriptor> Dial(const std::string& address, absl::Duration timeout) {
  return Open(address, [&](int socket, const sockaddr* target, socklen_t length) {
    const timeval limit = absl::ToTimeval(timeout);  // On Linux it applies to connect too.
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
    if (connect(socket, target, length) == 0) return true;
    if (errno == EINPROGRESS) errno = ETIMEDOUT;
    return false;
  });
}

void GiveUpSendingAfter(const Descriptor& socket, absl::Duration time) {
  const auto ms = static_cast<unsigned>(absl::ToInt64Milliseconds(time));
  setsockopt(socket.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &ms, sizeof(ms));
}

int PortOf(const Descriptor& socket) { return EndOf(socket, getsockname).second; }

std::string PeerOf(const Descriptor& socket) {
  const auto [host, port] = EndOf(socket, getpeername);
  if (!host.empty()) {
    const bool is_v6 = absl::StrContains(host, ':');  // It is written as gRPC does.
    return absl::StrCat(is_v6 ? "ipv6:[" : "ipv4:", host, is_v6 ? "]:" : ":", port);
  }
  ucred peer{};
  socklen_t length = sizeof(peer);
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer.pid == 0 ? "another container" : absl::StrCat("process ", peer.pid);
}

}  // namespace tdserve
