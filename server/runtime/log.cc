#include "server/runtime/log.h"

#include <utility>

#include <absl/time/clock.h>

#include "core/base/text.h"

namespace tdserve {

void Log::WriteLine(std::string_view line) {
  constexpr size_t kMaxLineBytes = 2000;
  if (!sink_) return;
  const std::string escaped = Escape(Abbreviate(line, kMaxLineBytes));
  const absl::MutexLock lock(mu_);
  if (!closed_) sink_(escaped);
}

void Log::Close() {
  const absl::MutexLock lock(mu_);
  closed_ = true;
}

void Log::WriteSparingly(std::string_view line) {
  int64_t left_out = 0;
  {
    const absl::MutexLock lock(mu_);
    const absl::Time now = absl::Now();
    if (now < quiet_until_) {
      ++left_out_;
      return;
    }
    quiet_until_ = now + absl::Seconds(1);
    left_out = std::exchange(left_out_, 0);
  }
  Write(line, left_out > 0
                  ? absl::StrCat(" (after ", left_out, " more such lines, which were left out)")
                  : "");
}

}  // namespace tdserve
