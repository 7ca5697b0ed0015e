#include "server/monitoring/slow_calls.h"

#include <absl/time/clock.h>

#include "core/base/text.h"

namespace tdserve {
namespace {

constexpr size_t kMaxCalls = 32;
constexpr size_t kMaxNameBytes = 256;  // A request may name anything, in up to 64 MiB.

}  // namespace

void SlowCalls::Add(std::string_view method, std::string_view subject, std::string_view client,
                    absl::Duration duration, absl::StatusCode code) {
  v1::GetActivityResponse::SlowCall call;
  call.set_method(method);
  call.set_name(Abbreviate(subject, kMaxNameBytes));
  call.set_client(Escape(client));
  call.set_duration_us(absl::ToInt64Microseconds(duration));
  call.set_code(static_cast<int32_t>(code));
  const absl::MutexLock lock(mu_);
  calls_.emplace_front(std::move(call), absl::Now());
  if (calls_.size() > kMaxCalls) calls_.pop_back();
}

void SlowCalls::AddTo(v1::GetActivityResponse& report) const {
  const absl::MutexLock lock(mu_);
  for (const auto& [call, end] : calls_)
    (*report.add_slow_calls() = call).set_age_ms(absl::ToInt64Milliseconds(absl::Now() - end));
}

}  // namespace tdserve
