#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <absl/status/status.h>
#include <absl/strings/str_cat.h>

namespace tdserve {

// Why a call failed, in more detail than its status code. The reason survives the wire and decides
// which exception the Python client raises.
enum class Reason : uint8_t {
  kKeyNotFound,       // NOT_FOUND. KeyError.
  kKeyConflict,       // ALREADY_EXISTS: a key would overwrite, or lie under, a leaf. KeyError.
  kNameNotFound,      // NOT_FOUND: the server holds no such tensordict.
  kIndexOutOfRange,   // OUT_OF_RANGE. IndexError.
  kInvalidValue,      // INVALID_ARGUMENT. ValueError.
  kWrongType,         // FAILED_PRECONDITION: the entry is of another kind. TypeError.
  kIncompatible,      // INVALID_ARGUMENT: shapes, dtypes or names do not fit. RuntimeError.
  kLocked,            // FAILED_PRECONDITION. RuntimeError.
  kReadOnly,          // FAILED_PRECONDITION: a write through a view.
  kVersionConflict,   // ABORTED: the stored version is not the expected one.
  kMalformed,         // INVALID_ARGUMENT: a message or file breaks its format.
  kLimitExceeded,     // RESOURCE_EXHAUSTED.
  kOutOfMemory,       // RESOURCE_EXHAUSTED: past the memory budget, or the device is full.
  kUnknownOutcome,    // ABORTED: a write was retried after the server had restarted.
  kUnauthenticated,   // UNAUTHENTICATED: the token or the client certificate is missing or unknown.
  kPermissionDenied,  // PERMISSION_DENIED: a write with a read-only token.
  kCheckpointFailed,  // FAILED_PRECONDITION: the server has no data folder, or cannot write to it.
  kInternal,          // INTERNAL.
};

// Returns a status with `reason` and the code that belongs to it.
absl::Status MakeError(Reason reason, std::string_view message);

// As MakeError, joining the message from `parts`.
template <typename... Parts>
absl::Status Error(Reason reason, const Parts&... parts) {
  return MakeError(reason, absl::StrCat(parts...));
}

// Returns nothing for success, and for failures of the transport, such as UNAVAILABLE.
std::optional<Reason> ReasonOf(const absl::Status& status);

// The spelling on the wire, such as "KEY_NOT_FOUND".
std::string_view ReasonName(Reason reason);
std::optional<Reason> ParseReason(std::string_view name);

}  // namespace tdserve
