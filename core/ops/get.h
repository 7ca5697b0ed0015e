#pragma once

#include <optional>

#include "core/model/node.h"

namespace tdserve {

// For the typed getters: a path through a tensor is simply missing.
inline GetOptions TypedGetOptions(GetAs as = GetAs::kStored, PadOptions padding = {}) {
  return {.default_value = Value(), .as = as, .padding = padding};
}

// What a typed getter returns for a result of Get.
absl::Status CheckKind(const Value& value, const NestedKey& key, bool matches, Kind expected);

template <typename T>
absl::StatusOr<T> Expect(const absl::StatusOr<Value>& result, const NestedKey& key, Kind expected) {
  TD_RETURN_IF_ERROR(result.status());
  TD_RETURN_IF_ERROR(CheckKind(*result, key, result->get_if<T>() != nullptr, expected));
  return result->get<T>();
}

// "right" or "left", as Python spells them; otherwise kIncompatible.
absl::StatusOr<PaddingSide> ParsePaddingSide(std::string_view name);

}  // namespace tdserve
