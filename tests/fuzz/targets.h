#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/limits.h"
#include "core/memory/memory.h"

// A target aborts on a broken invariant. The sanitizers and libFuzzer's limits see to the rest.

namespace tdserve::fuzz {

// Puts in force the limits of a small server, so that an input which asks for much work must be
// refused.
class SmallServer {
 public:
  const MemoryBudget& budget() const { return budget_; }

 private:
  const Limits limits_{.max_results = 64,
                       .max_entries = 4096,
                       .max_non_tensor_values = 4096,
                       .max_index_rows = 4096};
  const MemoryBudget budget_{1 << 20, 0, 4 << 20};
  const LimitScope limit_scope_{limits_};
  const MemoryBudget::Scope budget_scope_{budget_, MemoryBudget::Use::kRead};
};

void Require(bool holds, std::string_view what);

// Bad input must get an error that says so, never an internal one.
void RequireExpected(const absl::Status& status);

void Wire(std::string_view input);
std::string WireSeed(uint32_t seed);

void Safetensors(std::string_view input);
std::string SafetensorsSeed(uint32_t seed);

void Frames(std::string_view input);
std::string FramesSeed(uint32_t seed);

void LogFile(std::string_view input);
std::string LogFileSeed(uint32_t seed);

void Requests(std::string_view input);
std::string RequestsSeed(uint32_t seed);

}  // namespace tdserve::fuzz
