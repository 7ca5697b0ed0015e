#pragma once

#include <string>
#include <string_view>

#include <absl/status/status.h>

// The rules for the names under which a server keeps tensordicts.

namespace tdserve {

inline constexpr std::string_view kResultPrefix = "~";

inline bool IsResult(std::string_view name) { return name.starts_with(kResultPrefix); }

// 128 random bits, in hexadecimal.
std::string RandomId();

// Whether a user may store something under `name`.
absl::Status CheckStoredName(std::string_view name);

}  // namespace tdserve
