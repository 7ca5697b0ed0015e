#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

namespace tdserve {

// For each name, the writes that cannot go on until it changes, such as takes from a queue.
//
// They are tried again at the end of the very turn that changed it, in order of arrival. So no
// later call can overtake one that could be served, and one that cannot holds nobody up.
//
// Thread-safe, but all calls except `size` are for the holder of the name's turn.
class Waitlists {
 public:
  // `retry` runs without a lock, and removes itself when its call has ended. Returns its id.
  uint64_t Add(std::string_view name, std::function<void()> retry) ABSL_LOCKS_EXCLUDED(mu_);
  void Remove(std::string_view name, uint64_t id) ABSL_LOCKS_EXCLUDED(mu_);

  void NoteChange(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  // Goes through the name's list for as long as the name has changed since the last time.
  void RetryAfterChanges(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  int64_t size() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct List {
    absl::btree_map<uint64_t, std::function<void()>> retries;
    bool has_changed = false;
  };

  absl::Mutex mu_;
  absl::flat_hash_map<std::string, List> lists_ ABSL_GUARDED_BY(mu_);  // None is empty.
  uint64_t last_id_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t size_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tdserve
