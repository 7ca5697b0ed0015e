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
constexpr int64_t kBatchBytes = int64_t{2} << 20;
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
  const int64_t skipped = offset - window_offset_;
  // Until then the window only grows, so that it holds all of a batch.
  if (skipped < 0 || skipped > std::min(window_bytes_, kBatchBytes)) {
    window_offset_ = offset;
    window_bytes_ = 0;
  }
  if (const int64_t end = window_offset_ + window_bytes_; offset + count > end) {
    for (; prefetched_until_ < std::min(offset + (2 * kPrefetchBytes), size());
         prefetched_until_ += kPrefetchBytes)
      file_.Prefetch(prefetched_until_, kPrefetchBytes);
    const int64_t more = std::min(std::max(offset + count - end, kMinReadBytes), size() - end);
    window_.resize(std::max(std::ssize(window_), window_bytes_ + more));
    TD_RETURN_IF_ERROR(file_.ReadAt(end, absl::MakeSpan(window_).subspan(window_bytes_, more)));
    window_bytes_ += more;
  }
  return std::string_view(window_).substr(offset - window_offset_, count);
}

absl::StatusOr<std::optional<FrameHeader>> FrameReader::CheckFrameAt(int64_t offset) {
  if (size() - offset < kHeaderBytes) return std::nullopt;
  TD_ASSIGN_OR_RETURN(const std::string_view bytes, BytesAt(offset, kHeaderBytes));
  const FrameHeader header = HeaderIn(bytes);
  if (header.frame_bytes() > size() - offset ||
      header.header_hash != HashOfHeader(bytes, {number_, offset}))
    return std::nullopt;
  TD_ASSIGN_OR_RETURN(const std::string_view frame, BytesAt(offset, header.frame_bytes()));
  if (HashOf(frame.substr(kHeaderBytes)) != header.body_hash) return std::nullopt;
  return header;
}

absl::Status FrameReader::Read(int64_t offset, Batch& batch) {
  batch.frames.clear();
  window_offset_ = batch.offset = offset;
  window_bytes_ = 0;
  while (offset - batch.offset <= kBatchBytes) {
    const absl::StatusOr<std::optional<FrameHeader>> checked = CheckFrameAt(offset);
    // After other frames, a failure is left for the next batch, so that those are applied.
    if (!checked.ok() && batch.frames.empty()) return checked.status();
    const std::optional<FrameHeader> header = checked.value_or(std::nullopt);
    if (!header) break;
    std::optional<v1::LogFrame> message(std::in_place);
    if (!message->ParseFromString(std::string_view(window_).substr(
            offset - batch.offset + kHeaderBytes, header->message_bytes)))
      message.reset();
    offset += header->frame_bytes();
    batch.frames.push_back({std::move(message), header->payload_bytes, offset});
  }
  std::swap(window_, batch.bytes);
  window_bytes_ = 0;
  return absl::OkStatus();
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
    TD_ASSIGN_OR_RETURN(const std::optional<FrameHeader> header, CheckFrameAt(offset));
    if (header) return true;
  }
  return false;
}

}  // namespace tdserve
