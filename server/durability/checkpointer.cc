#include "server/durability/checkpointer.h"

#include <absl/time/clock.h>

#include "core/base/limits.h"
#include "core/base/names.h"
#include "core/base/text.h"
#include "server/durability/log_reader.h"

namespace tdserve {
namespace {

// After a checkpoint that the log needs has failed. The wait is at least as long as the attempt.
constexpr absl::Duration kRetryAfter = absl::Milliseconds(500);

std::string Since(absl::Time start) {
  return absl::FormatDuration(absl::Ceil(absl::Now() - start, absl::Microseconds(100)));
}

// The next checkpoint removes the log, and somebody may yet want what was dropped from it.
absl::Status KeepCopies(const std::filesystem::path& folder, uint64_t first_file) {
  for (const uint64_t number : ListLogFiles(folder)) {
    if (number < first_file) continue;
    const std::filesystem::path path = folder / LogFileName(number);
    std::error_code error;
    std::filesystem::copy_file(path, path.string() + ".dropped",
                               std::filesystem::copy_options::overwrite_existing, error);
    if (error) return absl::ErrnoToStatus(error.value(), Escape(path.string()) + ": cannot copy");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Checkpointer::Start(Options options) {
  options_ = std::move(options);
  const absl::Time start = absl::Now();
  TD_ASSIGN_OR_RETURN(DataFolder folder,
                      DataFolder::Open(options_.folder, options_.device, store_.Now()));
  const std::optional<CheckpointIndex::Log> earlier_log = folder.log();
  if (options_.durability != "checkpoint") {
    lineage_ = earlier_log ? earlier_log->lineage : RandomId().substr(0, 16);
    const auto ask = [this] {
      const absl::MutexLock lock(mu_);
      log_has_asked_ = true;
    };
    journal_ = std::make_unique<Journal>(
        WriteLog::Options{options_.folder, /*replies_wait=*/options_.durability == "sync",
                          options_.max_log_bytes, earlier_log ? earlier_log->first_file : 0, ask},
        log_, store_, options_.device);
  }

  // What has been stored must open, whatever the limits are now and however it has grown.
  Limits lifted;
  for (const LimitFlag& flag : LimitFlags()) lifted.*flag.limit = INT64_MAX;
  const LimitScope scope(lifted);
  TD_ASSIGN_OR_RETURN(Store::Snapshot snapshot, folder.Load(store_.Now()));
  log_.Write("restored ", snapshot.names.size(), " names from ", options_.folder.string(), " in ",
             Since(start));
  store_.Restore(std::move(snapshot));
  bool has_dropped = false;
  if (earlier_log) {
    TD_ASSIGN_OR_RETURN(has_dropped, RedoLog(folder, *earlier_log));
  }
  if (has_dropped || folder.may_lack_writes()) folder.SkipLostIds(store_);
  store_.RemoveExpired();

  // A full disk must not keep the stored data from being read, so nothing here stops the start.
  const auto writes = options_.durability == "sync" ? DataFolder::Writes::kNoneIsLost
                                                    : DataFolder::Writes::kMayBeLost;
  absl::Status outcome;
  if (has_dropped || (earlier_log && journal_ == nullptr)) {
    outcome = Save(folder, writes).status();  // Or the next start would meet that log again.
  } else if (journal_ == nullptr) {
    if (const absl::Status marked = folder.MarkInUse(); !marked.ok())
      log_.Write("a crash before the next checkpoint may make row ids repeat: ", marked.message());
  }
  const absl::MutexLock lock(mu_);
  writes_ = writes;
  state_ = State{folder.as_of(), outcome};
  thread_ = std::jthread([this, folder = std::move(folder)]() mutable { Run(std::move(folder)); });
  return absl::OkStatus();
}

absl::StatusOr<bool> Checkpointer::RedoLog(DataFolder& folder, const CheckpointIndex::Log& entry) {
  const absl::Time start = absl::Now();
  if (journal_ != nullptr) {
    TD_ASSIGN_OR_RETURN(v1::KeptReplies kept, folder.LoadReplies(entry));
    for (KeptReplies::Reply& reply : *kept.mutable_replies())
      journal_->replies.Add(std::move(reply));
  }
  const auto apply = [&](const v1::LoggedWrite& write, const Value& value) -> absl::Status {
    absl::StatusOr<std::string> response = options_.redo(write, value);
    if (!response.ok())
      return WithContext(response.status(), "cannot redo a write to " + Quote(write.name()));
    if (journal_ != nullptr) journal_->replies.Add(ReplyTo(write, *std::move(response)));
    return absl::OkStatus();
  };
  // Each member of a lazy stack would keep the memory of all the rows that were joined with it.
  const auto may_join = [&](std::string_view name) {
    const absl::StatusOr<Version> version = store_.Read(name);
    return version.ok() && !version->content.has_lazy_stack();
  };
  TD_ASSIGN_OR_RETURN(const LogRead read,
                      ReadLog({options_.folder, entry.first_file, options_.device,
                               options_.drop_log_from, apply, may_join}));
  store_.FreeSpareRoom();
  log_.Write("redid ", read.write_count, " writes from ", FormatBytes(read.bytes), " of log in ",
             Since(start));
  if (const std::optional<LogPlace>& place = options_.drop_log_from; place && read.has_stopped) {
    TD_RETURN_IF_ERROR(KeepCopies(options_.folder, place->file));
    log_.Write("warning: dropped the log from ", place->ToString(),
               " on, and kept a copy of any file of it as *.dropped");
  } else if (read.torn_at && read.is_tail_garbled) {
    const absl::Status copied = KeepCopies(options_.folder, read.torn_at->file);
    log_.Write("warning: dropped ", read.torn_bytes, " damaged bytes at the log's end, from ",
               read.torn_at->ToString(), "; ",
               copied.ok() ? "a copy of the file is kept as *.dropped" : copied.message());
  } else if (read.torn_at) {
    log_.Write("dropped an unfinished write at ", read.torn_at->ToString());
  }
  return read.has_stopped || read.is_tail_garbled;
}

void Checkpointer::Request(Callback done) {
  {
    const absl::MutexLock lock(mu_);
    if (state_) return requests_.push_back(std::move(done));
  }
  std::move(done)(Error(Reason::kCheckpointFailed, "this server has no --data-dir"));
}

std::optional<Checkpointer::State> Checkpointer::state() {
  const absl::MutexLock lock(mu_);
  return state_;
}

absl::Status Checkpointer::Stop(bool save) {
  if (!thread_.joinable()) return absl::OkStatus();
  absl::Status status;
  {
    const absl::MutexLock lock(mu_);
    stopping_ = true;
    if (save)
      requests_.emplace_back([&status](const Outcome& outcome) { status = outcome.status(); });
    if (save) writes_ = DataFolder::Writes::kNoneIsLost;
  }
  if (journal_ != nullptr) journal_->log.Sync();
  thread_.join();
  return status;
}

void Checkpointer::Run(DataFolder folder) {
  absl::Duration pause;  // Before one that the log needs.
  for (absl::Time due = absl::Now() + options_.interval;;) {
    const bool is_needed = journal_ != nullptr && journal_->log.NeedsCheckpoint();
    std::vector<Callback> requests;
    DataFolder::Writes writes{};
    {
      const absl::MutexLock lock(mu_);
      if (is_needed) {
        mu_.AwaitWithTimeout(absl::Condition(this, &Checkpointer::HasRequest), pause);
      } else if (mu_.AwaitWithDeadline(absl::Condition(this, &Checkpointer::HasWork), due) &&
                 !HasRequest()) {
        log_has_asked_ = false;  // It may have asked for the one that has just ended.
        continue;
      }
      if (stopping_ && requests_.empty()) return;
      requests.swap(requests_);
      writes = writes_;
    }
    const absl::Time start = absl::Now();
    const Outcome outcome = Save(folder, writes);
    for (Callback& done : requests) std::move(done)(outcome);
    pause = outcome.ok() ? absl::ZeroDuration() : std::max(kRetryAfter, absl::Now() - start);
    due = absl::Now() + options_.interval;
  }
}

Checkpointer::Outcome Checkpointer::CutAndSave(DataFolder& folder, DataFolder::Writes writes) {
  const absl::Time as_of = store_.Now();
  if (journal_ == nullptr) return folder.Save(store_.TakeSnapshot(), as_of, writes);
  DataFolder::LogCut cut{.lineage = lineage_};
  Store::Snapshot snapshot;
  journal_->log.Sync();  // So that little is left to sync while the writes wait.
  {
    const auto closed = journal_->log.gate().Close();
    TD_ASSIGN_OR_RETURN(cut.first_file, journal_->log.Cut());
    snapshot = store_.TakeSnapshot(Store::Moment::kCutOfLog);
    cut.replies = journal_->replies.List(as_of);
  }
  return folder.Save(std::move(snapshot), as_of, writes, &cut);
}

Checkpointer::Outcome Checkpointer::Save(DataFolder& folder, DataFolder::Writes writes) {
  const absl::Time start = absl::Now();
  Outcome outcome = CatchErrors([&] { return CutAndSave(folder, writes); });
  if (!outcome.ok()) {
    outcome =
        Error(Reason::kCheckpointFailed, "the checkpoint failed: ", outcome.status().message());
    // The log has a failed one tried again twice a second, which is not worth a line each time.
    const bool is_needed = journal_ != nullptr && journal_->log.NeedsCheckpoint();
    const absl::MutexLock lock(mu_);
    if (!is_needed || stopping_ || !state_ || state_->outcome.ok())
      log_.Write(outcome.status().message());
  } else if (outcome->written_bytes > 0) {
    log_.Write("checkpoint of ", outcome->name_count, " names: wrote ",
               FormatBytes(outcome->written_bytes), " in ", Since(start));
  }
  if (journal_ != nullptr) journal_->log.EndCheckpoint(outcome.status());
  const absl::MutexLock lock(mu_);
  state_ = State{folder.as_of(), outcome.status()};
  return outcome;
}

}  // namespace tdserve
