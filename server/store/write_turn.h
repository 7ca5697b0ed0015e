#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "server/store/store.h"

namespace tdserve {

// The right to write some names, held while their new content is made outside the store's lock.
class Store::WriteTurn {
 public:
  WriteTurn(Store& store, std::initializer_list<std::string_view> names)
      : store_(store), names_(names) {
    const absl::MutexLock lock(store_.mu_);
    // All at once or none, so that two writes cannot each hold what the other waits for.
    while (IsAnyTaken()) store_.write_ended_.Wait(&store_.mu_);
    for (const std::string_view name : names_) store_.being_written_.emplace(name);
  }
  ~WriteTurn() {
    const absl::MutexLock lock(store_.mu_);
    for (const std::string_view name : names_) store_.being_written_.erase(name);
    store_.write_ended_.SignalAll();
  }
  WriteTurn(const WriteTurn&) = delete;
  WriteTurn& operator=(const WriteTurn&) = delete;

 private:
  bool IsAnyTaken() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(store_.mu_) {
    bool is_taken = false;
    for (const std::string_view name : names_) is_taken |= store_.being_written_.contains(name);
    return is_taken;
  }

  Store& store_;
  std::vector<std::string_view> names_;
};

}  // namespace tdserve
