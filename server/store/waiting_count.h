#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace tdserve {

// The number of calls that wait for one thing. Thread-safe.
class WaitingCount {
 public:
  // Counts a call for as long as it lives, which the count must outlive.
  using Token = std::shared_ptr<void>;

  Token Add() {
    ++count_;
    return {&count_, [](std::atomic<int64_t>* count) { --*count; }};
  }

  int64_t value() const { return count_; }

 private:
  std::atomic<int64_t> count_ = 0;
};

}  // namespace tdserve
