#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include <absl/status/statusor.h>

#include "core/base/limits.h"

namespace tdserve {

// Counts the calls of one kind that are under way, against a limit. Thread-safe.
class Quota {
 public:
  struct GiveBack {
    void operator()(Quota* quota) const { --quota->used_; }
  };
  using Slot = std::unique_ptr<Quota, GiveBack>;

  Quota(Limit limit, std::string_view units) : limit_(limit), units_(units) {}

  absl::StatusOr<Slot> Take() {
    int64_t used = used_;
    do {
      if (absl::Status room = CheckLimit(limit_, used + 1, units_); !room.ok()) return room;
    } while (!used_.compare_exchange_weak(used, used + 1));
    return Slot(this);
  }

  int64_t used() const { return used_; }

 private:
  const Limit limit_;
  const std::string_view units_;
  std::atomic<int64_t> used_ = 0;
};

struct Quotas {
  Quota uploads{&Limits::max_uploads, "uploads at once"};
  Quota downloads{&Limits::max_downloads, "downloads at once"};
  Quota waiters{&Limits::max_waiters, "waiters"};
};

}  // namespace tdserve
