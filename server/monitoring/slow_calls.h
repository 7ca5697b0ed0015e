#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <utility>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include "tdserve/v1/admin.pb.h"

namespace tdserve {

// The latest calls that took long, for `tdctl top`. Thread-safe.
class SlowCalls {
 public:
  static constexpr absl::Duration kThreshold = absl::Milliseconds(100);

  // Notes a call that has just ended. `subject` is the name that it was about.
  void Add(std::string_view method, std::string_view subject, std::string_view client,
           absl::Duration duration, absl::StatusCode code) ABSL_LOCKS_EXCLUDED(mu_);

  void AddTo(v1::GetActivityResponse& report) const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  mutable absl::Mutex mu_;
  // Each with its end, newest first.
  std::deque<std::pair<v1::GetActivityResponse::SlowCall, absl::Time>> calls_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tdserve
