#pragma once

#include <cstdint>

#include "tdserve/status.h"

namespace tdserve {

// What a caller's token allows.
enum class Rights : uint8_t { kRead, kReadWrite };

inline absl::Status ReadOnlyTokenError() {
  return Error(Reason::kPermissionDenied, "this token is read-only");
}

}  // namespace tdserve
