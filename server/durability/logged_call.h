#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/durability/kept_replies.h"
#include "server/durability/write_log.h"
#include "server/store/commit_recorder.h"
#include "server/store/store.h"

namespace tdserve {

// What a server with a write-ahead log has beside its checkpoints.
struct Journal {
  Journal(WriteLog::Options options, Log& messages, const Store& of, c10::Device on)
      : log(std::move(options), messages), store(of), device(on) {}

  WriteLog log;
  KeptReplies replies;
  const Store& store;
  const c10::Device device;
};

// The step of one call that commits. While it lives, that commit goes to the log first, and no
// checkpoint can cut the log. It belongs to the thread that makes it.
class LoggedCall final : CommitRecorder {
 public:
  struct Call {
    std::string_view method;
    std::string request;                // Without its value and its source.
    Value value;                        // What those gave, if it is an upload.
    std::optional<c10::Device> device;  // Of the value.
    std::string_view request_id;
    std::optional<v1::LoggedCaller> caller;
  };

  LoggedCall(Journal& journal, const Call& call);
  ~LoggedCall() override;
  LoggedCall(const LoggedCall&) = delete;
  LoggedCall& operator=(const LoggedCall&) = delete;

  // Unset unless it has logged a commit.
  std::optional<WriteLog::Position> position() const { return position_; }

  // For a retry after a restart. It does nothing for a call that has logged nothing.
  void KeepReply(std::string_view response);

 private:
  absl::Status Write(const Commit& commit) override;
  absl::Status Append(const Commit& commit);

  Journal& journal_;
  const Call& call_;
  std::optional<WriteLog::Position> position_;
  std::optional<KeptReplies::Reply> reply_;  // Without the response.
};

// What KeptReplies needs of a write.
KeptReplies::Reply ReplyTo(const v1::LoggedWrite& write, std::string response);

}  // namespace tdserve
