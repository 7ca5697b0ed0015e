#include "server/rpc/stream_watch.h"

#include "core/device/staging.h"

namespace tdserve {

void StreamingCall::Watch() {
  {
    const absl::MutexLock lock(link_->mu);
    link_->call = this;
  }
  const absl::MutexLock lock(runtime().streams.mu_);
  runtime().streams.links_.push_back(link_);
}

void StreamingCall::PostStep(WorkerPool::Task step) const {
  Post([link = link_, step = std::move(step)]() mutable {
    const absl::MutexLock lock(link->mu);
    if (link->call != nullptr) std::move(step)();
  });
}

void StreamingCall::NoteProgress(size_t bytes) const {
  link_->mu.AssertHeld();
  link_->recent_bytes += static_cast<int64_t>(bytes);
}

void StreamingCall::Close() const {
  link_->mu.AssertHeld();
  link_->call = nullptr;
}

void StreamingCall::Detach() const {
  const absl::MutexLock lock(link_->mu);
  link_->call = nullptr;
}

void StreamWatch::Sweep(absl::Time now, absl::Duration idle_timeout) {
  std::vector<std::shared_ptr<StreamingCall::Link>> links;
  {
    const absl::MutexLock lock(mu_);
    std::erase_if(links_, [](const auto& link) { return link.expired(); });
    for (const auto& link : links_) links.push_back(link.lock());
  }
  for (const auto& shared : links) {
    if (!shared) continue;
    StreamingCall::Link& link = *shared;
    if (!link.mu.try_lock()) continue;  // It is at work.
    const int64_t bytes = std::exchange(link.recent_bytes, 0);
    if (bytes > 0 || link.idle_since > now) link.idle_since = now;
    // One that has only just begun has had no time to move anything.
    const bool has_had_time = std::exchange(link.swept_at, now).value_or(now) != now;
    if (StreamingCall* call = link.call; call != nullptr && has_had_time && bytes < kChunkBytes) {
      absl::Status status = CatchErrors([&] {
        call->Pause();
        return absl::OkStatus();
      });
      if (now - link.idle_since >= idle_timeout) {
        status = Error(Reason::kLimitExceeded, "the client was idle for ",
                       absl::FormatDuration(idle_timeout), " (--idle-timeout)");
      }
      if (!status.ok()) call->TimeOut(status);
    }
    link.mu.unlock();
  }
}

}  // namespace tdserve
