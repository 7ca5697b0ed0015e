#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "tdserve/client.h"

// Everything here throws on failure.

namespace tdserve::bench {

inline constexpr int64_t kMiB = int64_t{1} << 20;

void Require(bool holds, const std::string& what);

// Runs the contenders in turn, once to warm up and then `rounds` times, and returns each one's
// median in milliseconds. Taking turns spreads the machine's noise over all of them.
std::vector<double> MedianMs(const std::vector<std::function<void()>>& contenders, int rounds);

// A field of /proc/PID/status, such as "VmHWM", in bytes.
int64_t MemoryOfProcess(pid_t pid, const std::string& field);

// Starts the peak of this process's resident memory anew.
void ResetPeakMemory();

// A program on loopback that prints "listening on ADDRESS", and is stopped with this object.
class Listener {
 public:
  explicit Listener(std::vector<std::string> command);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  pid_t pid() const { return pid_; }
  const std::string& address() const { return address_; }

 private:
  pid_t pid_ = 0;
  std::string address_;
};

// The tdserve program beside this one, and a client of it.
struct ServerProcess {
  explicit ServerProcess(const std::string& device);

  Listener process;
  Client client;
};

}  // namespace tdserve::bench
