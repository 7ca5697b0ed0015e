#pragma once

#include <string>
#include <string_view>
#include <utility>

#include <absl/status/statusor.h>

#include "tdserve/status.h"

#define TD_RETURN_IF_ERROR(expression)                            \
  do {                                                            \
    if (absl::Status td_status = (expression); !td_status.ok()) { \
      return td_status;                                           \
    }                                                             \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define TD_ASSIGN_OR_RETURN(target, ...) \
  TD_ASSIGN_OR_RETURN_IMPL(TD_CONCAT(td_result_, __LINE__), target, __VA_ARGS__)
#define TD_ASSIGN_OR_RETURN_IMPL(result, target, ...)  \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define TD_CONCAT(a, b) TD_CONCAT_IMPL(a, b)
#define TD_CONCAT_IMPL(a, b) a##b

namespace tdserve {

template <typename... Parts>
absl::Status Malformed(const Parts&... parts) {
  return Error(Reason::kMalformed, parts...);
}

// Puts "context: " before the message, keeping the code and the reason.
absl::Status WithContext(const absl::Status& status, std::string_view context);

template <typename T>
absl::StatusOr<T> WithContext(absl::StatusOr<T> result, std::string_view context) {
  if (result.ok()) return result;
  return WithContext(result.status(), context);
}

// Only for use in a catch block.
absl::Status StatusFromCurrentException();

// Calls `body`, turning what libtorch or the allocator throws into a status.
template <typename Body>
auto CatchErrors(Body&& body) -> decltype(body()) {
  try {
    return std::forward<Body>(body)();
  } catch (...) {
    return StatusFromCurrentException();
  }
}

}  // namespace tdserve
