#pragma once

#include <cstdint>
#include <string>

#include <absl/time/time.h>

#include "tdserve/call_options.h"

namespace tdserve::cli {

// Shows a transfer's progress on standard error, if that is a terminal and the transfer is long
// enough to be waited for. Destroying it erases the bar.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  // Options for a call that reports to this bar.
  CallOptions Attach();

 private:
  void Update(int64_t done_bytes, int64_t total_bytes);

  std::string label_;
  absl::Time start_;
  absl::Time next_draw_;
  bool drawn_ = false;
};

}  // namespace tdserve::cli
