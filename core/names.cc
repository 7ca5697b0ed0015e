#include "core/names.h"

#include "core/text.h"
#include "tdserve/status.h"

namespace tdserve {

absl::Status CheckStoredName(std::string_view name) {
  constexpr size_t kMaxStoredNameBytes = 1024;
  if (name.empty()) return Error(Reason::kInvalidValue, "the name is empty");
  if (IsResult(name)) {
    return Error(Reason::kInvalidValue, "names that start with ", Quote(kResultPrefix),
                 " are reserved for results");
  }
  if (name.size() <= kMaxStoredNameBytes) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, "the name has ", name.size(), " bytes; the limit is ",
               kMaxStoredNameBytes);
}

}  // namespace tdserve
