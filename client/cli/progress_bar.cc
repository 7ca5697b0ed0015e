#include "client/cli/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "core/base/text.h"

namespace tdserve::cli {
namespace {

constexpr absl::Duration kDrawInterval = absl::Milliseconds(100);
constexpr int kBarWidth = 24;
constexpr std::string_view kEraseLine = "\r\x1b[K";

size_t TerminalColumns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string label)
    : label_(std::move(label)), start_(absl::Now()), next_draw_(start_ + kDrawInterval) {}

ProgressBar::~ProgressBar() {
  if (drawn_) std::cerr << kEraseLine;
}

CallOptions ProgressBar::Attach() {
  if (isatty(STDERR_FILENO) == 0) return {};
  return {.on_progress = [this](int64_t done, int64_t total) { Update(done, total); }};
}

void ProgressBar::Update(int64_t done_bytes, int64_t total_bytes) {
  const absl::Time now = absl::Now();
  if (now < next_draw_ || total_bytes == 0) return;
  next_draw_ = now + kDrawInterval;
  drawn_ = true;
  const double fraction = static_cast<double>(done_bytes) / static_cast<double>(total_bytes);
  const double rate = static_cast<double>(done_bytes) / absl::ToDoubleSeconds(now - start_);
  const std::string line = absl::StrFormat(
      "%s [%-*s] %3.0f%%  %s of %s  %s/s", label_, kBarWidth,
      std::string(static_cast<size_t>(fraction * kBarWidth), '#'), fraction * 100,
      FormatBytes(done_bytes), FormatBytes(total_bytes), FormatBytes(static_cast<int64_t>(rate)));
  // A line that wrapped could not be erased.
  std::cerr << kEraseLine << line.substr(0, TerminalColumns() - 1);
}

}  // namespace tdserve::cli
