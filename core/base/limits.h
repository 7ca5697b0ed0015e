#pragma once

#include <cstdint>
#include <string_view>

#include <absl/types/span.h>

#include "tdserve/limits.h"

namespace tdserve {

using Limit = int64_t Limits::*;

struct LimitFlag {
  enum Range : uint8_t { kSize, kCount, kUpToDefault };

  Limit limit;
  std::string_view name;  // Without the dashes.
  Range range;
  std::string_view help;
};

// Every limit that is a number.
absl::Span<const LimitFlag> LimitFlags();

// Puts `limits`, which must outlive it, in force on this thread. Outside any, the defaults are.
class LimitScope {
 public:
  explicit LimitScope(const Limits& limits);
  ~LimitScope();
  LimitScope(const LimitScope&) = delete;
  LimitScope& operator=(const LimitScope&) = delete;

 private:
  const Limits* outer_;
};

const Limits& CurrentLimits();

// kLimitExceeded: "70 dimensions are more than the limit of 32 (--max-rank)".
absl::Status LimitError(Limit limit, int64_t amount, std::string_view units);

inline absl::Status CheckLimit(Limit limit, int64_t amount, std::string_view units) {
  return amount <= CurrentLimits().*limit ? absl::OkStatus() : LimitError(limit, amount, units);
}

}  // namespace tdserve
