#pragma once

#include <optional>

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

namespace tdserve {

// A c10::Event that leaves other devices alone. libtorch's CUDA events, even as they are destroyed,
// end by selecting the device that was current, which on a new thread is GPU 0. Selecting a GPU
// creates a context that takes hundreds of MiB of it. A DeviceGuard ends without doing that.
//
// Methods throw what libtorch throws.
class DeviceEvent {
 public:
  // Marks the work that `stream` has been given so far.
  explicit DeviceEvent(c10::Stream stream) : device_(stream.device()) {
    const c10::DeviceGuard guard(device_);
    event_.emplace(device_.type()).record(stream);
  }
  ~DeviceEvent() {
    try {
      const c10::DeviceGuard guard(device_);
      event_.reset();
    } catch (...) {  // NOLINT(bugprone-empty-catch): a failed device cannot be selected.
    }
  }
  DeviceEvent(const DeviceEvent&) = delete;
  DeviceEvent& operator=(const DeviceEvent&) = delete;

  // NOLINTBEGIN(bugprone-unchecked-optional-access): only the destructor empties it.

  // Makes what `stream` is given from now on run after the marked work.
  void Precede(c10::Stream stream) const {
    const c10::DeviceGuard guard(device_);
    event_->block(stream);
  }

  bool IsDone() const {
    const c10::DeviceGuard guard(device_);
    return event_->query();
  }

  void Wait() const {
    const c10::DeviceGuard guard(device_);
    event_->synchronize();
  }

  // NOLINTEND(bugprone-unchecked-optional-access)

 private:
  c10::Device device_;
  std::optional<c10::Event> event_;
};

}  // namespace tdserve
