#include "tdserve/nested_key.h"

#include <algorithm>

#include <absl/strings/str_join.h>

#include "core/base/text.h"

namespace tdserve {

bool NestedKey::StartsWith(const NestedKey& prefix) const {
  return prefix.size() <= size() &&
         std::equal(prefix.parts_.begin(), prefix.parts_.end(), parts_.begin());
}

std::string NestedKey::Join(std::string_view separator) const {
  return absl::StrJoin(parts_, separator);
}

std::string NestedKey::ToString() const {
  const std::string names = absl::StrJoin(
      parts_, ", ", [](std::string* out, const std::string& name) { *out += Quote(name); });
  return size() == 1 ? names : absl::StrCat("(", names, ")");
}

}  // namespace tdserve
