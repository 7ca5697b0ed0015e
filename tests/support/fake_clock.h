#pragma once

#include <atomic>
#include <functional>

#include <absl/time/clock.h>

namespace tdserve {

// A clock that moves only when told to.
class FakeClock {
 public:
  std::function<absl::Time()> AsFunction() {
    return [this] { return start_ + absl::Milliseconds(elapsed_ms_.load()); };
  }
  void Advance(absl::Duration duration) { elapsed_ms_ += absl::ToInt64Milliseconds(duration); }

 private:
  absl::Time start_ = absl::Now();
  std::atomic<int64_t> elapsed_ms_ = 0;
};

}  // namespace tdserve
