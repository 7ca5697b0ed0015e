#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/types/span.h>

#include "core/base/file.h"
#include "tdserve/v1/write_log.pb.h"

// The files of a write-ahead log, as frames. docs/files.md describes them.

namespace tdserve {

inline constexpr uint32_t kLogFormatVersion = 3;

// Where a frame starts.
struct LogPlace {
  // From such as "log-00000007.wal:4096", which ToString gives.
  static std::optional<LogPlace> Parse(std::string_view text);
  std::string ToString() const;

  bool operator==(const LogPlace&) const = default;

  uint64_t file = 0;
  int64_t offset = 0;
};

std::string LogFileName(uint64_t number);
// The numbers of the folder's log files, in rising order.
std::vector<uint64_t> ListLogFiles(const std::filesystem::path& folder);

// As it is stored, in little-endian order.
struct FrameHeader {
  int64_t frame_bytes() const {
    return int64_t{sizeof(FrameHeader)} + message_bytes + payload_bytes;
  }

  uint32_t message_bytes = 0;
  uint32_t payload_bytes = 0;
  uint64_t body_hash = 0;
  // Of the fields above and of the frame's place, so that a frame within a user's tensor, or one
  // that is left over from another file, is never taken for a real one.
  uint64_t header_hash = 0;
};

// Making a frame has two steps, because its place is only known under the log's lock.
void EncodeFrame(const v1::LogFrame& message, const absl::Cord& payload, std::string& frame);
void SealFrame(LogPlace place, absl::Span<char> frame);

// Reads the frames of one file. Not thread-safe.
class FrameReader {
 public:
  // Frames that follow each other. It is reused, so that its memory is.
  struct Batch {
    struct Frame {
      std::optional<v1::LogFrame> message;  // None if it cannot be parsed.
      int64_t payload_bytes = 0;
      int64_t end = 0;  // In the file.
    };

    std::string_view PayloadOf(const Frame& frame) const {
      return std::string_view(bytes).substr(frame.end - frame.payload_bytes - offset,
                                            frame.payload_bytes);
    }

    std::vector<Frame> frames;
    std::string bytes;
    int64_t offset = 0;  // Of those in the file.
  };

  FrameReader(File file, uint64_t number) : file_(std::move(file)), number_(number) {}

  int64_t size() const { return file_.size(); }

  // Reads a few MiB of whole, undamaged frames. It gives none unless one starts there.
  absl::Status Read(int64_t offset, Batch& batch);

  // Whether the file ends within a frame that starts there, as when a write was interrupted.
  absl::StatusOr<bool> EndsWithinFrameAt(int64_t offset);
  // Whether a whole one starts anywhere after `offset`.
  absl::StatusOr<bool> HasFrameAfter(int64_t offset);

 private:
  // Gives nothing unless a whole, undamaged frame starts there.
  absl::StatusOr<std::optional<FrameHeader>> CheckFrameAt(int64_t offset);
  // They must lie within the file. Valid until the next call.
  absl::StatusOr<std::string_view> BytesAt(int64_t offset, int64_t count);

  File file_;
  uint64_t number_;
  std::string window_;
  int64_t window_offset_ = 0;
  int64_t window_bytes_ = 0;
  int64_t prefetched_until_ = 0;
};

}  // namespace tdserve
