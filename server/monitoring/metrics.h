#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include <absl/container/node_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <google/protobuf/descriptor.h>

#include "server/monitoring/slow_calls.h"

namespace prometheus {
class Collectable;
class Counter;
class Exposer;
class Histogram;
class Registry;
template <typename T>
class Family;
}  // namespace prometheus

namespace tdserve {

class Monitor;

// Prometheus metrics. Labels are only methods, status codes and devices, never users' text.
// Thread-safe.
class Metrics {
  // A counter for each status code but OK.
  using Failures =
      std::array<prometheus::Counter*, static_cast<size_t>(absl::StatusCode::kUnauthenticated) + 1>;

 public:
  // The counters of one RPC.
  class Method {
   public:
    const std::string& name() const { return name_; }
    void CountReceived(size_t bytes) const;
    void CountSent(size_t bytes) const;
    void CountCall(absl::StatusCode code, absl::Duration elapsed) const;

   private:
    friend class Metrics;

    std::string name_;
    prometheus::Counter* calls_ = nullptr;
    prometheus::Family<prometheus::Counter>* errors_ = nullptr;
    const Failures* failures_ = nullptr;
    prometheus::Histogram* seconds_ = nullptr;
    prometheus::Counter* received_ = nullptr;
    prometheus::Counter* sent_ = nullptr;
    mutable std::atomic<int64_t> error_count_ = 0;  // Over all codes.
  };

  explicit Metrics(const Monitor& monitor);
  ~Metrics();
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;

  const Method& MethodOf(const google::protobuf::Descriptor& request) const {
    return methods_.at(&request);
  }

  SlowCalls& slow_calls() const { return slow_calls_; }

  // Fills in the uptime, the methods' totals and the slow calls.
  v1::GetActivityResponse Report() const;

  // Serves /metrics over HTTP on HOST:PORT until this goes, and returns the port. Not thread-safe.
  absl::StatusOr<int> Listen(const std::string& address);

 private:
  std::shared_ptr<prometheus::Registry> registry_;
  std::shared_ptr<prometheus::Collectable> gauges_;
  absl::node_hash_map<const google::protobuf::Descriptor*, Method> methods_;
  Failures failures_{};
  mutable SlowCalls slow_calls_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace tdserve
