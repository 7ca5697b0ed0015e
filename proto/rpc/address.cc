#include "proto/rpc/address.h"

#include <arpa/inet.h>

#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

namespace tdserve {

// A name other than localhost could resolve to anything.
bool IsLoopback(std::string_view address) {
  if (address.starts_with(kUnixScheme)) return true;
  const std::string host(address.substr(0, address.rfind(':')));
  in_addr ip{};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &ip) == 1 && ntohl(ip.s_addr) >> 24U == IN_LOOPBACKNET);
}

bool IsLocalTarget(std::string_view address) {
  const std::string lower = absl::AsciiStrToLower(address);
  std::string_view rest = lower;
  for (const std::string_view scheme : {"dns:///", "dns:", "ipv4:", "ipv6:"})
    rest = absl::StripPrefix(rest, scheme);
  // Connecting to the wildcard address, which a server prints, reaches this machine.
  return IsLoopback(rest) || rest.starts_with("0.0.0.0:") || rest.starts_with("[::]:");
}

}  // namespace tdserve
