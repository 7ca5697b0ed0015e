#include "server/durability/log_file.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <utility>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "core/base/errors.h"
#include "core/memory/host_memory.h"
#include "proto/files/checksum.h"

namespace tdserve {
namespace {

static_assert(std::endian::native == std::endian::little && sizeof(FrameHeader) == 24);

constexpr int64_t kHeaderBytes = sizeof(FrameHeader);
// Short reads are checked while they are in the processor's cache, and the system reads ahead.
constexpr int64_t kMinReadBytes = int64_t{256} << 10;
// So much that the joined appends of a batch get huge pages.
constexpr int64_t kBatchBytes = int64_t{8} << 20;
// A file's first batch is short, since nothing can be applied while it is read.
constexpr int64_t kFirstBatchBytes = int64_t{256} << 10;

std::optional<uint64_t> NumberOfLogFile(std::string_view name) {
  std::string_view digits = name;
  uint64_t number = 0;
  const bool is_log = absl::ConsumePrefix(&digits, "log-") &&
                      absl::ConsumeSuffix(&digits, ".wal") && absl::SimpleAtoi(digits, &number) &&
                      LogFileName(number) == name;
  return is_log ? std::optional(number) : std::nullopt;
}

uint64_t HashOfHeader(std::string_view frame, LogPlace place) {
  return HashOf(frame.substr(0, offsetof(FrameHeader, header_hash)),
                (place.file << 40) + place.offset);
}

}  // namespace

std::optional<LogPlace> LogPlace::Parse(std::string_view text) {
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits(':', 1));
  const std::optional<uint64_t> file = NumberOfLogFile(parts.first);
  int64_t offset = 0;
  if (!file || !absl::SimpleAtoi(parts.second, &offset) || offset < 0) return std::nullopt;
  return LogPlace{*file, offset};
}

std::string LogPlace::ToString() const { return absl::StrCat(LogFileName(file), ":", offset); }

std::string LogFileName(uint64_t number) { return absl::StrFormat("log-%08d.wal", number); }

std::vector<uint64_t> ListLogFiles(const std::filesystem::path& folder) {
  std::vector<uint64_t> numbers;
  for (const std::string& name : File::NamesIn(folder)) {
    if (const std::optional<uint64_t> number = NumberOfLogFile(name)) numbers.push_back(*number);
  }
  std::ranges::sort(numbers);
  return numbers;
}

void EncodeFrame(const v1::LogFrame& message, const absl::Cord& payload, std::string& frame) {
  frame.assign(kHeaderBytes, '\0');
  message.AppendToString(&frame);
  FrameHeader header{.message_bytes = static_cast<uint32_t>(frame.size() - kHeaderBytes),
                     .payload_bytes = static_cast<uint32_t>(payload.size())};
  absl::AppendCordToString(payload, &frame);
  header.body_hash = HashOf(std::string_view(frame).substr(kHeaderBytes));
  std::memcpy(frame.data(), &header, kHeaderBytes);
}

void SealFrame(LogPlace place, absl::Span<char> frame) {
  const uint64_t hash = HashOfHeader({frame.data(), frame.size()}, place);
  std::memcpy(frame.data() + offsetof(FrameHeader, header_hash), &hash, sizeof(hash));
}

bool FrameReader::HasRoomFor(int64_t offset, int64_t count) const {
  const int64_t skipped = offset - window_offset_;
  return window_ && skipped >= 0 && std::cmp_less_equal(skipped + count, window_.nbytes());
}

absl::StatusOr<std::string_view> FrameReader::BytesAt(int64_t offset, int64_t count) {
  if (!HasRoomFor(offset, count)) {
    window_offset_ = offset;
    window_bytes_ = 0;
  }
  if (!HasRoomFor(offset, count)) {
    TD_RETURN_IF_ERROR(CatchErrors([&] {
      window_ = AllocateOnHost(std::max(count, std::min(kBatchBytes, size())));
      return absl::OkStatus();
    }));
  }
  const absl::Span<char> window(static_cast<char*>(window_.mutable_data()), window_.nbytes());
  if (const int64_t end = window_offset_ + window_bytes_; offset + count > end) {
    const absl::Span<char> more = window.subspan(
        window_bytes_, std::min(std::max(offset + count - end, kMinReadBytes), size() - end));
    TD_RETURN_IF_ERROR(file_.ReadAt(end, more));
    window_bytes_ += std::ssize(more);
  }
  return std::string_view(window.data() + (offset - window_offset_), count);
}

absl::StatusOr<std::optional<FrameHeader>> FrameReader::HeaderAt(int64_t offset) {
  if (size() - offset < kHeaderBytes) return std::nullopt;
  TD_ASSIGN_OR_RETURN(const std::string_view bytes, BytesAt(offset, kHeaderBytes));
  FrameHeader header;
  std::memcpy(&header, bytes.data(), kHeaderBytes);
  if (header.header_hash != HashOfHeader(bytes, {number_, offset})) return std::nullopt;
  return header;
}

absl::StatusOr<std::optional<FrameBytes>> FrameReader::BodyAt(int64_t offset,
                                                              const FrameHeader& header) {
  if (header.frame_bytes() > size() - offset) return std::nullopt;
  TD_ASSIGN_OR_RETURN(std::string_view body, BytesAt(offset, header.frame_bytes()));
  body.remove_prefix(kHeaderBytes);
  if (HashOf(body) != header.body_hash) return std::nullopt;
  return FrameBytes{body.substr(0, header.message_bytes), body.substr(header.message_bytes)};
}

absl::Status FrameReader::Fill(Batch& batch) {
  // Only for the first frame may the window move or grow.
  const auto fits = [&](int64_t bytes) {
    return batch.frames.empty() || HasRoomFor(batch.end, bytes);
  };
  const int64_t limit = batch.end == 0 ? kFirstBatchBytes : size();
  while (batch.end < limit && fits(kHeaderBytes)) {
    TD_ASSIGN_OR_RETURN(const std::optional<FrameHeader> header, HeaderAt(batch.end));
    if (!header || !fits(header->frame_bytes())) break;
    TD_ASSIGN_OR_RETURN(const std::optional<FrameBytes> frame, BodyAt(batch.end, *header));
    if (!frame) break;
    batch.frames.push_back(*frame);
    batch.end += frame->size();
  }
  return absl::OkStatus();
}

absl::Status FrameReader::Read(int64_t offset, Batch& batch) {
  batch.frames.clear();
  window_ = std::move(batch.memory);
  window_offset_ = batch.end = offset;
  window_bytes_ = 0;
  const absl::Status status = Fill(batch);
  batch.memory = std::exchange(window_, {});
  // After other frames, a failure is left for the next batch, so that those are applied.
  if (batch.frames.empty()) return status;
  // With the log left in the cache, a start would fault in twice as much memory.
  // The last ones stay, since dropping pages that have only just come interrupts every core.
  if (const int64_t old = offset - (offset % kBatchBytes); old > 0) file_.Uncache(0, old);
  return absl::OkStatus();
}

absl::StatusOr<bool> FrameReader::EndsWithinFrameAt(int64_t offset) {
  if (size() - offset < kHeaderBytes) return true;
  TD_ASSIGN_OR_RETURN(const std::optional<FrameHeader> header, HeaderAt(offset));
  return header && header->frame_bytes() > size() - offset;
}

absl::StatusOr<bool> FrameReader::HasFrameAfter(int64_t offset) {
  while (++offset < size()) {
    TD_ASSIGN_OR_RETURN(const std::optional<FrameHeader> header, HeaderAt(offset));
    if (!header) continue;
    TD_ASSIGN_OR_RETURN(const std::optional<FrameBytes> frame, BodyAt(offset, *header));
    if (frame) return true;
  }
  return false;
}

}  // namespace tdserve
