#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>

#include <c10/core/Stream.h>

#include "tests/sim/caching_allocator.h"
#include "tests/sim/sim_device.h"

namespace tdserve::sim {

inline constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;
inline constexpr c10::DeviceIndex kDeviceCount = 2;

// The value of an environment variable, if that is a number.
std::optional<int64_t> NumberIn(const char* variable);

// Everything that happens gets the next ticket.
using Ticket = uint64_t;

// A point in a stream: what an event records.
struct Mark {
  c10::Stream stream;
  Ticket ticket;
};

// An allocation, on the device or pinned. A device address is never made readable; the bytes lie
// elsewhere.
struct Block {
  struct Write {
    size_t begin;
    size_t end;
    Ticket ticket;
  };

  char* address = nullptr;
  char* bytes = nullptr;
  size_t size = 0;
  Ticket allocated = 0;
  std::deque<Write> recent_writes;  // By the compute stream.
  int copies_in_flight = 0;
};

// The simulator's memory and streams. Callers hold `mutex`, which is recursive because kernels
// allocate and free.
class Machine {
 public:
  static Machine& Get();

  void* Allocate(size_t size, bool pinned);
  void Free(void* address);

  // The block that holds `address`, or null.
  Block* Find(const void* address);

  // Where the `size` bytes at a device address are kept. They must lie within one allocation.
  char* BytesAt(const void* address, size_t size);

  // Notes a write of the compute stream, and checks a copy stream's access against those.
  void NoteWrite(const void* address, size_t size);
  void CheckOrdered(c10::Stream stream, const void* address, size_t size);

  // `on_device` runs before later work that is ordered after it, and `on_host` only once the host
  // waits for it.
  void Enqueue(c10::Stream stream, std::function<void()> on_device, std::function<void()> on_host);
  Mark Record(c10::Stream stream) const { return {stream, ticket_}; }
  void WaitInStream(c10::Stream stream, Mark mark);

  void RunOnDevice(Mark mark);
  void RunToHost(Mark mark);
  void Synchronize(Mark mark);
  void SynchronizeDevice(c10::DeviceIndex device);
  bool IsDone(Mark mark);

  // What is left of `capacity` by the process that TDSERVE_SIM_NEIGHBOUR stands for.
  int64_t UsableBytes() const;

  std::recursive_mutex mutex;
  Counters counters;
  int64_t capacity = NumberIn("TDSERVE_SIM_CAPACITY").value_or(kDefaultCapacity);
  CachingAllocator allocator;  // Both devices share it.
  int64_t peak_bytes = 0;
  std::array<bool, kDeviceCount> has_context = {};

 private:
  struct Work {
    Ticket ticket;
    std::function<void()> on_device;
    std::function<void()> on_host;
  };
  struct Queue {
    std::deque<Work> work;
    Ticket compute_awaited = 0;
  };

  std::map<const char*, Block> blocks_;
  std::unordered_map<c10::Stream, Queue> queues_;
  Ticket ticket_ = 0;
  bool failed_ = false;
};

// Holds the machine's mutex.
class Locked {
 public:
  Machine* operator->() const { return &Machine::Get(); }

 private:
  std::scoped_lock<std::recursive_mutex> lock_{Machine::Get().mutex};
};

}  // namespace tdserve::sim
