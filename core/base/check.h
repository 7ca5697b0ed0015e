#pragma once

#include <cstdlib>

#include <absl/log/absl_check.h>

// States an invariant, and ends the process if that is broken:
//
//   TD_DCHECK(block.begin <= block.end) << "a block's dropped rows precede its visible ones";
//
// No input may be able to trip one. The condition is evaluated only where the variable
// TDSERVE_CHECK_INVARIANTS is set, as the tests do. It is no compile-time switch, because prebuilt
// abseil needs NDEBUG in every build, and the tests should run the very program that is released.
#define TD_DCHECK(condition) ABSL_CHECK(!::tdserve::InvariantsAreChecked() || (condition))

namespace tdserve {

inline bool InvariantsAreChecked() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets variables once threads run.
  static const bool are_checked = std::getenv("TDSERVE_CHECK_INVARIANTS") != nullptr;
  return are_checked;
}

}  // namespace tdserve
