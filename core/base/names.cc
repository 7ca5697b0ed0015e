#include "core/base/names.h"

#include <random>

#include <absl/strings/str_format.h>

#include "core/base/limits.h"
#include "core/base/text.h"
#include "tdserve/status.h"

namespace tdserve {

std::string RandomId() {
  thread_local std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

absl::Status CheckStoredName(std::string_view name) {
  if (name.empty()) return Error(Reason::kInvalidValue, "the name is empty");
  if (IsResult(name)) {
    return Error(Reason::kInvalidValue, "names that start with ", Quote(kResultPrefix),
                 " are reserved for results");
  }
  return CheckLimit(&Limits::max_name_bytes, std::ssize(name), "bytes in a name");
}

}  // namespace tdserve
