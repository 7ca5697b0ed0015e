#include "core/base/text.h"

#include <algorithm>
#include <array>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <utf8_validity.h>

namespace tdserve {
namespace {

constexpr size_t kMaxQuotedBytes = 200;

bool IsContinuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

// For one character beyond ASCII. UTF-8 sorts as its code points do.
bool IsControl(std::string_view character) {
  // NOLINTBEGIN(misc-misleading-bidirectional)
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kRanges = {{
      {"\xC2\x80", "\xC2\x9F"},          // U+0080 to U+009F, the C1 controls.
      {"\xD8\x9C", "\xD8\x9C"},          // U+061C, the Arabic letter mark.
      {"\xE2\x80\x8E", "\xE2\x80\x8F"},  // U+200E and U+200F, the other direction marks.
      {"\xE2\x80\xA8", "\xE2\x80\xAE"},  // U+2028 to U+202E, which break or reverse a line.
      {"\xE2\x81\xA6", "\xE2\x81\xA9"},  // U+2066 to U+2069, the direction isolates.
  }};
  // NOLINTEND(misc-misleading-bidirectional)
  return std::ranges::any_of(kRanges, [&](const auto& range) {
    return range.first <= character && character <= range.second;
  });
}

// The length of the printable character that starts `text`, or 0.
size_t PrintableLength(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  if (first < 0x80) return first >= 0x20 && first != 0x7F ? 1 : 0;
  size_t length = 1;
  while (length < std::min<size_t>(text.size(), 4) && IsContinuation(text[length])) ++length;
  if (!IsUtf8(text.substr(0, length))) return 0;
  return IsControl(text.substr(0, length)) ? 0 : length;
}

}  // namespace

bool IsUtf8(std::string_view text) { return utf8_range::IsStructurallyValid(text); }

std::vector<std::string_view> TrimmedLines(std::string_view text) {
  std::vector<std::string_view> lines =
      absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n');
  for (std::string_view& line : lines) line = absl::StripAsciiWhitespace(line);
  return lines;
}

std::string Escape(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length == 0) absl::StrAppendFormat(&escaped, "\\x%02x", static_cast<uint8_t>(text[0]));
    escaped += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return escaped;
}

std::string Abbreviate(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return std::string(text);
  while (max_bytes > 0 && IsContinuation(text[max_bytes])) --max_bytes;
  return absl::StrCat(text.substr(0, max_bytes), "...");
}

std::string Quote(std::string_view text) {
  const std::string shown =
      absl::StrReplaceAll(Abbreviate(text, kMaxQuotedBytes), {{"\\", "\\\\"}, {"\"", "\\\""}});
  return absl::StrCat("\"", Escape(shown), "\"");
}

std::string FormatShape(c10::IntArrayRef shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024; ++unit) amount /= 1024;
  return absl::StrFormat("%.1f %s", amount, kUnits.at(unit));
}

}  // namespace tdserve
