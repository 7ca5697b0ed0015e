#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "tdserve/client.h"

// Everything here throws on failure.

namespace tdserve::bench {

inline constexpr int64_t kMiB = int64_t{1} << 20;

void Require(bool holds, const std::string& what);

// A measurement. Its spread is half the interquartile range of its samples, divided by it.
struct Figure {
  // NOLINTBEGIN(google-explicit-constructor,misc-explicit-constructor): it stands for its value.
  Figure(double own_value = 0, std::optional<double> own_spread = {})
      : value(own_value), spread(own_spread) {}
  operator double() const { return value; }
  // NOLINTEND(google-explicit-constructor,misc-explicit-constructor)

  double value;
  std::optional<double> spread;
};

Figure Median(std::vector<double> samples);

// Runs the contenders in turn, once to warm up and then `rounds` times, and returns each one's
// median in milliseconds. Taking turns spreads the machine's noise over all of them.
std::vector<Figure> MedianMs(const std::vector<std::function<void()>>& contenders, int rounds);

// As MedianMs, for short calls: the mean of `calls` of them, which takes in the rare expensive
// ones.
std::vector<Figure> MeanMs(const std::vector<std::function<bool()>>& contenders, int calls);

// One line of the table, printed as JSON for the Python program that runs this one.
struct Row {
  std::string work;
  Figure ours;
  std::string peer;
  Figure theirs;
  std::optional<double> at_most;  // The target for ours / theirs.
  std::string unit = "ms";
};
void Report(const Row& row);

at::Tensor RandomBytes(int64_t size);

// Rollouts of 1 to 128 tokens, eight to a uid.
TensorDict Rollouts(int64_t rows);

// A field of /proc/PID/status, such as "VmHWM", in bytes.
int64_t MemoryOfProcess(pid_t pid, const std::string& field);

// Starts the peak of this process's resident memory anew.
void ResetPeakMemory();

// Where servers listen: on loopback, unless two_hosts.py has made another host for them.
std::string ServerHost();
inline bool IsOneHost() { return ServerHost() == "127.0.0.1"; }
std::string ThisProgram();

// A program on that host that prints "listening on ADDRESS", and is stopped with this object.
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

// In calls.cc, device_work.cc, queues.cc, scaling.cc and transfers.cc.
void TinyCalls(const std::string& device);
void TinyCallsBesideRedis(const std::string& device);
void ManyClients(const std::string& device);
void BusyName(const std::string& device);
void Waiters(const std::string& device);
void GroupBy(const std::string& device);
void Sampling(const std::string& device);
void PaddedGet(const std::string& device);
void Queues(const std::string& device);
void Keys(const std::string& device);
void Buffers(const std::string& device);
void RowWrites(const std::string& device);
void Ragged(const std::string& device);
void Transfer(const std::string& device);
void Leaves(const std::string& device);
void Large(const std::string& device);

// A bare gRPC server that answers Renew with nothing, until it is stopped.
inline constexpr std::string_view kServeEmptyFlag = "--serve-empty-calls";
void ServeEmptyCalls();

}  // namespace tdserve::bench
