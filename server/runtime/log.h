#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include <absl/strings/str_cat.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

namespace tdserve {

// One-line messages for the operator, with control characters escaped. Thread-safe.
class Log {
 public:
  using Sink = std::function<void(std::string_view)>;

  // Without a sink, nothing is logged.
  explicit Log(Sink sink) : sink_(std::move(sink)) {}

  template <typename... Parts>
  void Write(const Parts&... parts) {
    WriteLine(absl::StrCat(parts...));
  }

  // The sink is never called once this has returned.
  void Close() ABSL_LOCKS_EXCLUDED(mu_);

  // For what clients can cause at any rate: at most a line a second, which counts those left out.
  void WriteSparingly(std::string_view line) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  void WriteLine(std::string_view line) ABSL_LOCKS_EXCLUDED(mu_);

  const Sink sink_;
  absl::Mutex mu_;
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
  absl::Time quiet_until_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  int64_t left_out_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tdserve
