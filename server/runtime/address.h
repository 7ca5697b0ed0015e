#pragma once

#include <string_view>

namespace tdserve {

inline constexpr std::string_view kUnixScheme = "unix:";

// Whether only this machine can reach HOST:PORT or unix:PATH.
bool IsLoopback(std::string_view address);

}  // namespace tdserve
