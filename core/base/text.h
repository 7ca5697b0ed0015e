#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <c10/util/ArrayRef.h>

// Renders users' text and numbers for messages, logs and terminals.

namespace tdserve {

bool IsUtf8(std::string_view text);

// The lines of a text file, without a byte order mark and the space around each.
std::vector<std::string_view> TrimmedLines(std::string_view text);

// Replaces with \xNN the bytes of invalid UTF-8, of control characters, and of those that break a
// line or change its direction.
std::string Escape(std::string_view text);

// At most the first `max_bytes` of `text`, cut between characters, and "..." if any are left out.
std::string Abbreviate(std::string_view text, size_t max_bytes);

// Abbreviated, escaped and in double quotes.
std::string Quote(std::string_view text);

// "[2, 3]".
std::string FormatShape(c10::IntArrayRef shape);

// "512 B" or "1.5 MiB".
std::string FormatBytes(int64_t bytes);

}  // namespace tdserve
