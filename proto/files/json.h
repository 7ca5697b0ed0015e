#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "core/base/errors.h"

namespace tdserve {

// Copying and printing JSON recurse, so deep input would overflow the stack.
inline bool IsShallow(const nlohmann::json& json, int levels = 16) {
  if (!json.is_structured()) return true;
  return levels > 0 && std::all_of(json.begin(), json.end(), [&](const nlohmann::json& item) {
           return IsShallow(item, levels - 1);
         });
}

// For text that nobody has checked. kMalformed, naming `what`, unless it is a JSON object.
inline absl::StatusOr<nlohmann::json> ParseObject(const std::string& text, std::string_view what) {
  nlohmann::json json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (json.is_object() && IsShallow(json)) return json;
  return Malformed(what, " is not a JSON object");
}

}  // namespace tdserve
