#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string_view>

#include "server/durability/log_file.h"
#include "tdserve/value.h"

namespace tdserve {

struct LogReading {
  c10::Device DeviceOf(const v1::LoggedWrite& write) const {
    return write.on_host() ? c10::kCPU : device;
  }

  std::filesystem::path folder;
  uint64_t first_file = 0;
  c10::Device device = c10::kCPU;   // The server's.
  std::optional<LogPlace> stop_at;  // Neither that frame nor any later one is read.
  // Gets each whole write, in order, but for what HeldAppends joins. The value is none if it has
  // none. A failure must change nothing.
  std::function<absl::Status(const v1::LoggedWrite&, const Value&)> apply;
  // Whether the name, as it is now, can take joined appends.
  std::function<bool(std::string_view name)> may_join = [](std::string_view) { return true; };
};

// How far a log has been read.
struct LogProgress {
  LogPlace end;
  int64_t write_count = 0;
};

struct LogRead {
  int64_t write_count = 0;
  int64_t bytes = 0;
  std::optional<LogPlace> torn_at;  // Where bytes begin that a crash has left unfinished.
  int64_t torn_bytes = 0;
  // Whether those are more than the start of a frame. A power cut can leave that, but so can a disk
  // that has lost acknowledged writes.
  bool is_tail_garbled = false;
  bool has_stopped = false;  // At `stop_at`.
};

// Reads a write-ahead log, and changes no file.
//
// What is not a whole frame is a torn tail if no whole frame follows it, and is dropped. Otherwise
// it is damage. That, or a failure of `apply`, gives an error that names the place and the way out.
absl::StatusOr<LogRead> ReadLog(const LogReading& reading);

}  // namespace tdserve
