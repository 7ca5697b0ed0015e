#include "server/monitoring/device_watch.h"

#include <absl/time/clock.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/base/errors.h"
#include "core/device/device.h"
#include "core/device/device_event.h"
#include "core/device/staging.h"

namespace tdserve {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(250);
constexpr absl::Duration kPollInterval = absl::Milliseconds(5);

// Giving memory back stalls the device, and so does taking it again. So it is done only for this
// much, and only after a whole period in which calls had no use for half of it.
constexpr int64_t kMinIdleBytes = int64_t{64} << 20;
constexpr absl::Duration kIdlePeriod = absl::Seconds(5);

}  // namespace

void DeviceWatch::Start() {
  if (options_.device.is_cpu()) return;
  prober_ = std::jthread([this] { Probe(); });
  judge_ = std::jthread([this] { Judge(); });
}

void DeviceWatch::Stop() {
  if (!prober_.joinable()) return;
  stop_probing_.Notify();
  prober_.join();
  stop_judging_.Notify();
  judge_.join();
}

void DeviceWatch::Probe() {
  while (!stop_probing_.WaitForNotificationWithTimeout(kTick) && !has_verdict_) {
    const absl::Status status = CatchErrors([&] {
      TD_RETURN_IF_ERROR(AwaitAnswer());
      if (options_.is_suspect()) TD_RETURN_IF_ERROR(CheckDeviceWorks(options_.device));
      ReleaseIdleMemory();
      return absl::OkStatus();
    });
    // Even an event takes memory, and a device that another process has filled has not failed.
    if (!status.ok() && ReasonOf(status) != Reason::kOutOfMemory) return Fail(status);
    ++answered_rounds_;
  }
}

// Waits until the work that is queued now has been done. It needs no kernel and no allocation.
absl::Status DeviceWatch::AwaitAnswer() const {
  const c10::Device device = options_.device;
  const DeviceEvent computed(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  // The copy streams come in turn, so a stuck one is soon met.
  const DeviceEvent copied(NextCopyStream(device));
  // Polling, because CUDA waits for an event by spinning.
  while (!computed.IsDone() || !copied.IsDone()) {
    if (has_verdict_) return absl::CancelledError();
    absl::SleepFor(kPollInterval);
  }
  return absl::OkStatus();
}

void DeviceWatch::ReleaseIdleMemory() {
  const absl::Time now = options_.clock();
  if (now < period_start_ + kIdlePeriod) return;
  period_start_ = now;
  const AllocatorUsage usage = UsageOf(options_.device);
  const int64_t cached = usage.reserved_bytes - usage.allocated_bytes;
  const int64_t wanted = usage.ever_allocated_bytes -
                         std::exchange(allocated_before_period_, usage.ever_allocated_bytes);
  if (cached >= kMinIdleBytes && wanted < cached / 2) ReleaseCachedMemory(options_.device);
}

// It counts its own ticks and reads no clock, so that a process that was suspended is not taken for
// a device that hangs.
void DeviceWatch::Judge() {
  int64_t rounds = 0;
  absl::Duration silence;
  while (!stop_judging_.WaitForNotificationWithTimeout(kTick) && !has_verdict_) {
    const int64_t before = std::exchange(rounds, answered_rounds_.load());
    silence = rounds == before ? silence + kTick : absl::ZeroDuration();
    if (silence > options_.timeout) {
      Fail(Error(Reason::kInternal, "it has not answered for ",
                 absl::FormatDuration(options_.timeout), " (--device-timeout)"));
    }
  }
}

void DeviceWatch::Fail(const absl::Status& cause) {
  if (has_verdict_.exchange(true)) return;
  failure_ = WithContext(cause, "device " + options_.device.str() + " has failed");
  failed_.Notify();
  options_.on_failure(failure_);
}

}  // namespace tdserve
