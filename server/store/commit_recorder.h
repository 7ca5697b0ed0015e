#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <absl/status/status.h>

#include "core/base/check.h"
#include "core/queue/queue.h"

namespace tdserve {

struct Version;

// Is told of each commit to a durable name just before anyone can see it, and may refuse it. This
// is where a write-ahead log hooks in. It is in force on its thread for as long as it lives, so
// that no handler has to pass it on. Each call's committing step has one; a write that is no call's
// must make its own.
class CommitRecorder {
 public:
  // What the commit can be redone from.
  enum class Source : uint8_t {
    kRequest,     // The call's request and the name as it was.
    kContent,     // Only the content that it gives the name.
    kOwnContent,  // Likewise, but the rows are those that the name has already.
    kRemoval,     // Nothing: the name stops being durable.
  };
  struct Commit {
    std::string_view name;
    uint64_t version = 0;  // The first that it gives, if any.
    Source source = Source::kRequest;
    const Version* content = nullptr;         // For kContent and kOwnContent.
    std::vector<std::string_view> new_names;  // Those that it creates or replaces.
    std::optional<int64_t> sampled_rows;      // Of a replay buffer.
    std::optional<Queue::Held> lease;         // That it ends.
  };

  // Succeeds if there is no recorder. On failure the commit must not happen. It does not throw.
  static absl::Status Record(const Commit& commit) {
    return current_ != nullptr ? current_->Write(commit) : absl::OkStatus();
  }

  CommitRecorder(const CommitRecorder&) = delete;
  CommitRecorder& operator=(const CommitRecorder&) = delete;

 protected:
  CommitRecorder() {
    TD_DCHECK(current_ == nullptr) << "a thread makes one write at a time";
    current_ = this;
  }
  virtual ~CommitRecorder() { current_ = nullptr; }

 private:
  virtual absl::Status Write(const Commit& commit) = 0;

  static inline thread_local CommitRecorder* current_ = nullptr;
};

}  // namespace tdserve
