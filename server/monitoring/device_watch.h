#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

#include <absl/status/status.h>
#include <absl/synchronization/notification.h>
#include <absl/time/time.h>
#include <c10/core/Device.h>

namespace tdserve {

// Finds out that an accelerator has failed or hangs, and gives back its memory when that lies idle.
//
// Any call into a hung driver may never return, so there are two threads. The prober makes all such
// calls, and counts each round that the device has answered. The judge makes none, and gives the
// verdict once that count has stood still for too long. Thread-safe, but for Start and Stop.
class DeviceWatch {
 public:
  struct Options {
    c10::Device device;
    // How long the device may leave the prober without an answer.
    absl::Duration timeout;
    // For the idleness of memory.
    std::function<absl::Time()> clock;
    // Asked in each round: whether to run a kernel, because a call has failed without a cause.
    std::function<bool()> is_suspect;
    // Called at most once, from either thread.
    std::function<void(const absl::Status& cause)> on_failure;
  };

  explicit DeviceWatch(Options options) : options_(std::move(options)) {}
  ~DeviceWatch() { Stop(); }
  DeviceWatch(const DeviceWatch&) = delete;
  DeviceWatch& operator=(const DeviceWatch&) = delete;

  // Does nothing for the CPU.
  void Start();

  // Does not return while the device hangs. The verdict comes all the same.
  void Stop();

  // OK until the device has failed, which is for good.
  absl::Status failure() const { return failed_.HasBeenNotified() ? failure_ : absl::OkStatus(); }

 private:
  void Probe();
  void Judge();
  absl::Status AwaitAnswer() const;
  void ReleaseIdleMemory();
  void Fail(const absl::Status& cause);

  const Options options_;
  std::atomic<int64_t> answered_rounds_ = 0;
  std::atomic<bool> has_verdict_ = false;
  absl::Status failure_;  // Written once, before `failed_` is notified.
  absl::Notification failed_;

  // The prober's: the start of the present period, and the allocator's running total at that time.
  absl::Time period_start_ = absl::InfinitePast();
  int64_t allocated_before_period_ = 0;

  absl::Notification stop_probing_;
  absl::Notification stop_judging_;
  std::jthread prober_;
  std::jthread judge_;
};

}  // namespace tdserve
