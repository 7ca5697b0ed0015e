#include "server/store/waitlists.h"

#include <utility>
#include <vector>

namespace tdserve {

uint64_t Waitlists::Add(std::string_view name, std::function<void()> retry) {
  const absl::MutexLock lock(mu_);
  lists_[name].retries.emplace(++last_id_, std::move(retry));
  ++size_;
  return last_id_;
}

void Waitlists::Remove(std::string_view name, uint64_t id) {
  const absl::MutexLock lock(mu_);
  const auto list = lists_.find(name);
  if (list == lists_.end()) return;
  size_ -= static_cast<int64_t>(list->second.retries.erase(id));
  if (list->second.retries.empty()) lists_.erase(list);
}

void Waitlists::NoteChange(std::string_view name) {
  const absl::MutexLock lock(mu_);
  if (const auto list = lists_.find(name); list != lists_.end()) list->second.has_changed = true;
}

void Waitlists::RetryAfterChanges(std::string_view name) {
  while (true) {
    std::vector<std::function<void()>> retries;
    {
      const absl::MutexLock lock(mu_);
      const auto list = lists_.find(name);
      if (list == lists_.end() || !std::exchange(list->second.has_changed, false)) return;
      retries.reserve(list->second.retries.size());
      for (const auto& [id, retry] : list->second.retries) retries.push_back(retry);
    }
    for (const auto& retry : retries) retry();
  }
}

int64_t Waitlists::size() {
  const absl::MutexLock lock(mu_);
  return size_;
}

}  // namespace tdserve
