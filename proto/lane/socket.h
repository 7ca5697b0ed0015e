#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

// Opening the sockets of lanes. Every failure is UNAVAILABLE.

namespace tdserve {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// With the text of errno.
absl::Status SocketError(std::string_view doing);

// HOST:PORT, where an IPv6 host is in brackets; or unix:PATH, where a leading "@" means the
// abstract namespace.
absl::StatusOr<Descriptor> Listen(const std::string& address);
absl::StatusOr<Descriptor> Dial(const std::string& address, absl::Duration timeout);

// Fails a TCP socket whose bytes have not been taken for so long, or with zero, never. Keepalive
// alone misses a host that goes while bytes are on their way.
void GiveUpSendingAfter(const Descriptor& socket, absl::Duration time);

// Of a TCP socket's own end.
int PortOf(const Descriptor& socket);
// For the log.
std::string PeerOf(const Descriptor& socket);

}  // namespace tdserve
