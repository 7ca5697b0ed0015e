#pragma once

#include <optional>

#include "core/model/node.h"

namespace tdserve {

// For the typed getters: a path through a tensor is simply missing.
inline GetOptions TypedGetOptions(GetAs as = GetAs::kStored, const PadOptions& padding = {}) {
  return {.default_value = Value(), .as = as, .padding = padding};
}

absl::Status WrongKind(const Value& value, const NestedKey& key, Kind expected);

// What a typed getter returns for an entry that Get has found.
template <typename T>
absl::StatusOr<T> Expect(const Value& value, const NestedKey& key, Kind expected) {
  if (const T* typed = value.get_if<T>()) return *typed;
  return WrongKind(value, key, expected);
}

// "right" or "left", as Python spells them; otherwise kIncompatible.
absl::StatusOr<PaddingSide> ParsePaddingSide(std::string_view name);

}  // namespace tdserve
