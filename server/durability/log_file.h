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
#include <c10/core/Storage.h>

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

// The body of a frame that has been checked.
struct FrameBytes {
  int64_t size() const {
    return int64_t{sizeof(FrameHeader)} + std::ssize(message) + std::ssize(payload);
  }

  std::string_view message;  // A serialised LogFrame.
  std::string_view payload;
};

// Reads the frames of one file. Not thread-safe.
class FrameReader {
 public:
  // Frames that follow each other. It is reused, so that its memory is.
  struct Batch {
    std::vector<FrameBytes> frames;
    int64_t end = 0;      // Of the last, in the file.
    c10::Storage memory;  // In which they lie.
  };

  FrameReader(File file, uint64_t number) : file_(std::move(file)), number_(number) {
    file_.ExpectReadsInOrder();
  }

  int64_t size() const { return file_.size(); }

  // Reads a few MiB of whole, undamaged frames. It gives none unless one starts there.
  absl::Status Read(int64_t offset, Batch& batch);

  // Whether the file ends within a frame that starts there, as when a write was interrupted.
  absl::StatusOr<bool> EndsWithinFrameAt(int64_t offset);
  // Whether a whole one starts anywhere after `offset`.
  absl::StatusOr<bool> HasFrameAfter(int64_t offset);

 private:
  // Gives nothing unless an undamaged header lies there. Its frame may pass the file's end.
  absl::StatusOr<std::optional<FrameHeader>> HeaderAt(int64_t offset);
  // Gives nothing unless the frame with this header is whole and undamaged.
  absl::StatusOr<std::optional<FrameBytes>> BodyAt(int64_t offset, const FrameHeader& header);
  // Adds the frames from the batch's end on, while the window has room for them.
  absl::Status Fill(Batch& batch);
  // They must lie within the file. Earlier ones stay valid as long as the window has room for
  // these.
  absl::StatusOr<std::string_view> BytesAt(int64_t offset, int64_t count);
  bool HasRoomFor(int64_t offset, int64_t count) const;

  File file_;
  uint64_t number_;
  // Its first `window_bytes_` are those of the file from `window_offset_` on.
  c10::Storage window_;
  int64_t window_offset_ = 0;
  int64_t window_bytes_ = 0;
};

}  // namespace tdserve
