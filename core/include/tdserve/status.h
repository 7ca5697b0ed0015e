#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <absl/status/status.h>
#include <absl/strings/str_cat.h>

namespace tdserve {

// Why a call failed, in more detail than its status code. A program should branch on the reason,
// and never on the message:
//
//   auto reward = remote.GetTensor("reward");
//   if (ReasonOf(reward.status()) == Reason::kKeyNotFound) ...
//
// A server sends the reason along with the code, so local and remote calls fail alike. Each comment
// below starts with the code that belongs to the reason. docs/protocol.md lists the exception that
// the Python client raises for each.
enum class Reason : uint8_t {
  // NOT_FOUND. The tensordict has no entry with this key.
  kKeyNotFound,
  // ALREADY_EXISTS. A new key would lie under a leaf, or a renamed one would overwrite an entry.
  kKeyConflict,
  // NOT_FOUND. The server has no tensordict of this name, or the result has expired.
  kNameNotFound,
  // OUT_OF_RANGE. A row or a row id does not exist, or a mask has the wrong length.
  kIndexOutOfRange,
  // INVALID_ARGUMENT. An argument or an option has a value that is not allowed.
  kInvalidValue,
  // FAILED_PRECONDITION. An entry or a value is of a kind that the call cannot use.
  kWrongType,
  // INVALID_ARGUMENT. Shapes, dtypes or dimension names do not fit together.
  kIncompatible,
  // FAILED_PRECONDITION. The call would change a locked tensordict.
  kLocked,
  // FAILED_PRECONDITION. The call would write through a view of a remote tensordict.
  kReadOnly,
  // ABORTED. The tensordict does not have the version that the write expected.
  kVersionConflict,
  // INVALID_ARGUMENT. A message or a file does not follow its format.
  kMalformed,
  // RESOURCE_EXHAUSTED. A size or a count is past one of the Limits, or one of the protocol's.
  kLimitExceeded,
  // RESOURCE_EXHAUSTED. The call would pass a memory budget, or the device or the host is full.
  kOutOfMemory,
  // ABORTED. A write was retried, and the server cannot tell whether an earlier attempt was
  // applied, because it has restarted or no longer has the reply. The retry was not applied.
  kUnknownOutcome,
  // UNAUTHENTICATED. The token is missing or unknown, or the client certificate is missing.
  kUnauthenticated,
  // PERMISSION_DENIED. The call writes, and the token is read-only.
  kPermissionDenied,
  // FAILED_PRECONDITION. The server has no data folder, or could not save a checkpoint to it.
  kCheckpointFailed,
  // INTERNAL. Something unexpected failed, such as the device or a call into libtorch.
  kInternal,
  // ABORTED. The lease on a queue's rows has ended, so they are offered again. Nothing was written.
  kLeaseLost,
  // OUT_OF_RANGE. The queue is finished, and no row that is left could become ready for this take.
  kEndOfQueue,
  // FAILED_PRECONDITION. The write-ahead log cannot take the write, as on a full disk.
  kLogFailed,
};

// Returns a status with `reason` and the code that belongs to it.
absl::Status MakeError(Reason reason, std::string_view message);

// As MakeError, joining the message from `parts`.
template <typename... Parts>
absl::Status Error(Reason reason, const Parts&... parts) {
  return MakeError(reason, absl::StrCat(parts...));
}

// Returns the reason that `status` carries. There is none for success, for failures of the
// transport such as UNAVAILABLE and DEADLINE_EXCEEDED, or for errors of the file system.
std::optional<Reason> ReasonOf(const absl::Status& status);

// Returns the reason's spelling on the wire, such as "KEY_NOT_FOUND".
std::string_view ReasonName(Reason reason);

// The reverse of ReasonName. Returns nullopt for a spelling that this release does not know.
std::optional<Reason> ParseReason(std::string_view name);

}  // namespace tdserve
