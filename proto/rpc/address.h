#pragma once

#include <string_view>

namespace tdserve {

inline constexpr std::string_view kUnixScheme = "unix:";

// Whether only this machine can reach HOST:PORT or unix:PATH.
bool IsLoopback(std::string_view address);

// Whether a client that is given this address stays on this machine. It knows gRPC's schemes too.
bool IsLocalTarget(std::string_view address);

}  // namespace tdserve
