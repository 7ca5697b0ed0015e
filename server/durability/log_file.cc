#include "server/durability/log_file.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "core/base/errors.h"
#include "proto/files/checksum.h"

namespace tdserve {
namespace {

static_assert(std::endian::native == std::endian::little && sizeof(FrameHeader) == 24);

constexpr int64_t kHeaderBytes = sizeof(FrameHeader);
constexpr int64_t kMinReadBytes = int64_t{64} << 10;
// So that the disk works on while the frames before are applied.
constexpr int64_t kPrefetchBytes = int64_t{16} << 20;

std::optional<uint64_t> NumberOfLogFile(std::string_view name) {
  std::string_view digits = name;
  uint64_t number = 0;
  const bool is_log = absl::ConsumePrefix(&digits, "log-") &&
                      absl::ConsumeSuffix(&digits, ".wal") && absl::SimpleAtoi(digits, &number) &&
                      LogFileName(number) == name;
  return is_log ? std::optional(number) : std::nullopt;
}

FrameHeader HeaderIn(std::string_view bytes) {
  FrameHeader header;
  std::memcpy(&header, bytes.data(), kHeaderBytes);
  return header;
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

absl::StatusOr<std::string_view> FrameReader::BytesAt(int64_t offset, int64_t count) {
  if (offset < window_offset_ || offset + count > window_offset_ + window_bytes_) {
    for (; prefetched_until_ < std::min(offset + (2 * kPrefetchBytes), size());
         prefetched_until_ += kPrefetchBytes)
      file_.Prefetch(prefetched_until_, kPrefetchBytes);
    const int64_t bytes = std::min(std::max(count, kMinReadBytes), size() - offset);
    window_.resize(std::max(std::ssize(window_), bytes));
    window_bytes_ = 0;
    TD_RETURN_IF_ERROR(file_.ReadAt(offset, absl::MakeSpan(window_).first(bytes)));
    window_offset_ = offset;
    window_bytes_ = bytes;
  }
  return std::string_view(window_).substr(offset - window_offset_, count);
}

absl::StatusOr<std::optional<FrameReader::Frame>> FrameReader::Read(int64_t offset) {
  if (size() - offset < kHeaderBytes) return std::nullopt;
  TD_ASSIGN_OR_RETURN(const std::string_view bytes, BytesAt(offset, kHeaderBytes));
  const FrameHeader header = HeaderIn(bytes);
  if (header.frame_bytes() > size() - offset ||
      header.header_hash != HashOfHeader(bytes, {number_, offset}))
    return std::nullopt;
  TD_ASSIGN_OR_RETURN(const std::string_view body,
                      BytesAt(offset + kHeaderBytes, header.frame_bytes() - kHeaderBytes));
  if (HashOf(body) != header.body_hash) return std::nullopt;
  return Frame{body.substr(0, header.message_bytes), body.substr(header.message_bytes),
               offset + header.frame_bytes()};
}

absl::StatusOr<bool> FrameReader::EndsWithinFrameAt(int64_t offset) {
  if (size() - offset < kHeaderBytes) return true;
  TD_ASSIGN_OR_RETURN(const std::string_view bytes, BytesAt(offset, kHeaderBytes));
  const FrameHeader header = HeaderIn(bytes);
  return header.frame_bytes() > size() - offset &&
         header.header_hash == HashOfHeader(bytes, {number_, offset});
}

absl::StatusOr<bool> FrameReader::HasFrameAfter(int64_t offset) {
  while (++offset < size()) {
    TD_ASSIGN_OR_RETURN(const std::optional<Frame> frame, Read(offset));
    if (frame) return true;
  }
  return false;
}

}  // namespace tdserve
