#include "tdserve/status.h"

#include <array>
#include <exception>
#include <new>

#include <absl/strings/cord.h>
#include <absl/strings/match.h>
#include <c10/util/Exception.h>

#include "core/base/errors.h"

namespace tdserve {
namespace {

constexpr std::string_view kReasonPayload = "tdserve/reason";

struct ReasonRow {
  Reason reason;
  std::string_view name;
  absl::StatusCode code;
};

using Code = absl::StatusCode;
constexpr auto kReasons = std::to_array<ReasonRow>({
    {Reason::kKeyNotFound, "KEY_NOT_FOUND", Code::kNotFound},
    {Reason::kKeyConflict, "KEY_CONFLICT", Code::kAlreadyExists},
    {Reason::kNameNotFound, "NAME_NOT_FOUND", Code::kNotFound},
    {Reason::kIndexOutOfRange, "INDEX_OUT_OF_RANGE", Code::kOutOfRange},
    {Reason::kInvalidValue, "INVALID_VALUE", Code::kInvalidArgument},
    {Reason::kWrongType, "WRONG_TYPE", Code::kFailedPrecondition},
    {Reason::kIncompatible, "INCOMPATIBLE", Code::kInvalidArgument},
    {Reason::kLocked, "LOCKED", Code::kFailedPrecondition},
    {Reason::kReadOnly, "READ_ONLY", Code::kFailedPrecondition},
    {Reason::kVersionConflict, "VERSION_CONFLICT", Code::kAborted},
    {Reason::kMalformed, "MALFORMED", Code::kInvalidArgument},
    {Reason::kLimitExceeded, "LIMIT_EXCEEDED", Code::kResourceExhausted},
    {Reason::kOutOfMemory, "OUT_OF_MEMORY", Code::kResourceExhausted},
    {Reason::kUnknownOutcome, "UNKNOWN_OUTCOME", Code::kAborted},
    {Reason::kUnauthenticated, "UNAUTHENTICATED", Code::kUnauthenticated},
    {Reason::kPermissionDenied, "PERMISSION_DENIED", Code::kPermissionDenied},
    {Reason::kCheckpointFailed, "CHECKPOINT_FAILED", Code::kFailedPrecondition},
    {Reason::kInternal, "INTERNAL", Code::kInternal},
    {Reason::kLeaseLost, "LEASE_LOST", Code::kAborted},
    {Reason::kEndOfQueue, "END_OF_QUEUE", Code::kOutOfRange},
    {Reason::kLogFailed, "LOG_FAILED", Code::kFailedPrecondition},
});

const ReasonRow& RowOf(Reason reason) {
  return *std::ranges::find(kReasons, reason, &ReasonRow::reason);
}

}  // namespace

absl::Status MakeError(Reason reason, std::string_view message) {
  absl::Status status(RowOf(reason).code, message);
  status.SetPayload(kReasonPayload, absl::Cord(ReasonName(reason)));
  return status;
}

std::optional<Reason> ReasonOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kReasonPayload);
  return payload ? ParseReason(std::string(*payload)) : std::nullopt;
}

std::string_view ReasonName(Reason reason) { return RowOf(reason).name; }

std::optional<Reason> ParseReason(std::string_view name) {
  const auto* row = std::ranges::find(kReasons, name, &ReasonRow::name);
  return row == kReasons.end() ? std::nullopt : std::optional(row->reason);
}

absl::Status WithContext(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  const std::string message = absl::StrCat(context, ": ", status.message());
  const std::optional<Reason> reason = ReasonOf(status);
  return reason ? MakeError(*reason, message) : absl::Status(status.code(), message);
}

absl::Status StatusFromCurrentException() {
  try {
    throw;
  } catch (const absl::BadStatusOrAccess& error) {
    return error.status();
  } catch (const c10::OutOfMemoryError& error) {
    return Error(Reason::kOutOfMemory, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    // The host allocator has no exception type of its own. Nor has a GPU that is too full for an
    // event, a pinned buffer or a kernel's code.
    const std::string_view message = error.what_without_backtrace();
    const bool out_of_memory = absl::StrContains(message, "can't allocate memory") ||
                               absl::StrContains(message, "CUDA error: out of memory");
    return Error(out_of_memory ? Reason::kOutOfMemory : Reason::kInternal, message);
  } catch (const std::bad_alloc&) {
    return Error(Reason::kOutOfMemory, "out of host memory");
  } catch (const std::exception& error) {
    return Error(Reason::kInternal, error.what());
  } catch (...) {
    return Error(Reason::kInternal, "unknown exception");
  }
}

}  // namespace tdserve
