#include "server/durability/write_log.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include <absl/time/clock.h>

#include "core/base/errors.h"
#include "core/base/text.h"

namespace tdserve {
namespace {

// From the start of one sync to the start of the next. It leaves each half a second to finish.
constexpr absl::Duration kSyncEvery = absl::Milliseconds(500);

absl::Status Refusal(const absl::Status& cause) {
  return Error(Reason::kLogFailed, "the write-ahead log cannot take this write: ", cause.message());
}

}  // namespace

WriteLog::WriteLog(Options options, Log& log)
    : options_(std::move(options)),
      log_(log),
      file_number_(options_.last_file),
      broken_(absl::UnavailableError("no checkpoint has been saved since the start")) {
  for (const uint64_t number : ListLogFiles(options_.folder)) {
    std::error_code error;
    const uintmax_t bytes =
        std::filesystem::file_size(options_.folder / LogFileName(number), error);
    bytes_ += error ? 0 : static_cast<int64_t>(bytes);
    file_number_ = std::max(file_number_, number);
  }
  syncer_ = std::jthread([this] { RunSyncs(); });
}

WriteLog::~WriteLog() {
  const absl::MutexLock lock(mu_);
  stopping_ = true;
  sync_wanted_.Signal();
}

WriteLog::State WriteLog::state() {
  const absl::MutexLock lock(mu_);
  State state{bytes_, is_starting_ ? absl::OkStatus() : CheckAccepts(),
              static_cast<int64_t>(end_) - 1, sync_count_};
  state.refusal.Update(append_failure_);
  return state;
}

WriteLog::Position WriteLog::end() {
  const absl::MutexLock lock(mu_);
  return end_;
}

absl::Status WriteLog::InFile(const absl::Status& status, uint64_t number) const {
  if (status.ok()) return status;
  return WithContext(status, Escape((options_.folder / LogFileName(number)).string()));
}

absl::Status WriteLog::CheckAccepts(bool may_pass_bound) const {
  const bool is_stuck =
      !may_pass_bound && bytes_ >= options_.max_bytes && !checkpoint_failure_.ok();
  if (broken_.ok() && !is_stuck) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      broken_.ok() ? "it has reached --max-log-bytes" : broken_.message(), "; ",
      checkpoint_failure_.ok() ? "a checkpoint is under way" : checkpoint_failure_.message()));
}

void WriteLog::UpdateMustWait() {
  must_wait_ = is_starting_ || (bytes_ >= options_.max_bytes && checkpoint_failure_.ok());
}

void WriteLog::Park(Task task) {
  {
    const absl::MutexLock lock(mu_);
    if (must_wait_) {
      ++parked_count_;
      return parked_.push_back(std::move(task));
    }
  }
  std::move(task)();
}

absl::StatusOr<WriteLog::Position> WriteLog::Append(v1::LoggedWrite write, ValueWriter* value) {
  // It may be what lets a checkpoint succeed, and there can only be one for each name.
  Extent extent{.may_pass_bound = write.method() == "Delete" || write.method() == "DeleteExported"};
  v1::LogFrame message;
  message.set_write_number(++last_write_number_);
  *message.mutable_write() = std::move(write);
  const absl::Status status = AppendFrames(message, value, extent);
  Position position = 0;
  bool is_half_full = false;
  {
    const absl::MutexLock lock(mu_);
    if (status.ok()) {
      position = ++end_;
      append_failure_ = absl::OkStatus();
    }
    UpdateMustWait();
    is_half_full = bytes_ >= options_.max_bytes / 2;
  }
  if (is_half_full) options_.on_needs_checkpoint();
  TD_RETURN_IF_ERROR(status);
  return position;
}

// The lock is taken for each frame, so a large write holds up a small one for a megabyte at most.
absl::Status WriteLog::AppendFrames(v1::LogFrame& message, ValueWriter* value, Extent& extent) {
  std::string frame;
  for (bool has_more = true; has_more; message.clear_write(), message.clear_value()) {
    const absl::Status encoded = CatchErrors([&]() -> absl::Status {
      absl::Cord payload;
      if (value != nullptr) {
        v1::ValueChunk chunk;
        TD_RETURN_IF_ERROR(value->Next(chunk));
        payload = chunk.payload();
        chunk.clear_payload();
        message.set_value(chunk.SerializeAsString());
      }
      has_more = value != nullptr && !value->done();
      message.set_has_more(has_more);
      EncodeFrame(message, payload, frame);
      return absl::OkStatus();
    });
    const absl::MutexLock appending(append_mu_);
    if (!encoded.ok() && extent.bytes > 0) TakeBack(extent);
    TD_RETURN_IF_ERROR(encoded);
    absl::Status status;
    if (file_bytes_ == 0) {
      v1::LogFrame start;
      start.mutable_start()->set_format_version(kLogFormatVersion);
      start.mutable_start()->set_previous_file_bytes(previous_file_bytes_);
      std::string start_frame;
      EncodeFrame(start, {}, start_frame);
      Extent of_start{.may_pass_bound = extent.may_pass_bound};
      status = AppendFrame(start_frame, of_start);
    }
    if (status.ok()) status = AppendFrame(frame, extent);
    if (status.ok()) continue;
    log_.WriteSparingly(Refusal(status).message());
    return Refusal(status);
  }
  return absl::OkStatus();
}

absl::Status WriteLog::AppendFrame(std::string& frame, Extent& extent) {
  {
    const absl::MutexLock lock(mu_);
    TD_RETURN_IF_ERROR(CheckAccepts(extent.may_pass_bound));
  }
  if (extent.begin < 0) extent.begin = file_bytes_;
  SealFrame({file_number_, file_bytes_}, absl::MakeSpan(frame));
  const absl::Status status = InFile(file_->WriteAt(file_bytes_, frame), file_number_);
  if (!status.ok()) TakeBack(extent);
  const int64_t written = status.ok() ? std::ssize(frame) : 0;
  file_bytes_ += written;
  extent.bytes += written;
  const absl::MutexLock lock(mu_);
  bytes_ += written;
  if (!status.ok()) append_failure_ = status;
  return status;
}

// Whole frames of an unfinished write do no harm, but they may be what has filled the disk. The
// sync is for a power cut, after which old frames could otherwise show behind new ones.
void WriteLog::TakeBack(const Extent& extent) {
  const int64_t size = extent.begin + extent.bytes == file_bytes_ ? extent.begin : file_bytes_;
  const absl::MutexLock syncing(sync_mu_);
  if (const absl::Status cut = file_->Truncate(size); !cut.ok())
    return Break(InFile(cut, file_number_));
  SyncFile();
  const absl::MutexLock lock(mu_);
  bytes_ -= std::exchange(file_bytes_, size) - size;
  sync_wanted_.Signal();
}

void WriteLog::WhenSynced(Position position, Synced done) {
  {
    const absl::MutexLock lock(mu_);
    if (position > synced_) {
      awaiting_sync_.emplace_back(position, std::move(done));
      return sync_wanted_.Signal();
    }
  }
  std::move(done)(absl::OkStatus());
}

bool WriteLog::HasSyncWork() const {
  return stopping_ || (!awaiting_sync_.empty() && !is_starting_);
}

void WriteLog::RunSyncs() {
  for (absl::Time due = absl::Now() + kSyncEvery;;) {
    {
      const absl::MutexLock lock(mu_);
      while (!HasSyncWork() &&
             !sync_wanted_.WaitWithTimeout(&mu_, std::min(due - absl::Now(), kSyncEvery))) {
      }
      if (stopping_) return;
    }
    due = absl::Now() + kSyncEvery;
    Sync();
  }
}

void WriteLog::Sync() {
  {
    const absl::MutexLock syncing(sync_mu_);
    bool is_behind = false;
    {
      const absl::MutexLock lock(mu_);
      is_behind = synced_ < end_;
    }
    if (is_behind) SyncFile();
  }
  Release();
}

// The system tells only one caller of a failure. So syncs never overlap, and each first looks
// whether the last has failed.
void WriteLog::SyncFile() {
  Position covered = 0;
  {
    const absl::MutexLock lock(mu_);
    if (!broken_.ok()) return;
    covered = end_;
  }
  if (const absl::Status synced = file_->SyncData(); !synced.ok())
    return Break(InFile(synced, file_number_));
  const absl::MutexLock lock(mu_);
  synced_ = covered;
  ++sync_count_;
}

void WriteLog::Break(const absl::Status& cause) {
  has_file_failed_ = true;
  log_.Write("writes are refused until a checkpoint succeeds: ", cause.message());
  {
    const absl::MutexLock lock(mu_);
    broken_.Update(cause);
  }
  options_.on_needs_checkpoint();
}

void WriteLog::Release() {
  std::vector<std::pair<Synced, absl::Status>> answered;
  std::vector<Task> unparked;
  {
    const absl::MutexLock lock(mu_);
    std::erase_if(awaiting_sync_, [&](auto& waiting) {
      mu_.AssertHeld();
      if (waiting.first > synced_ && (broken_.ok() || is_starting_)) return false;
      // Not kLogFailed, which promises that nothing has changed. A retry gets the reply once a
      // checkpoint has made the write durable.
      answered.emplace_back(
          std::move(waiting.second),
          waiting.first <= synced_
              ? absl::OkStatus()
              : absl::UnavailableError(absl::StrCat(
                    "the write has applied, but may not be on disk: ", CheckAccepts().message())));
      return true;
    });
    UpdateMustWait();
    if (!must_wait_) unparked.swap(parked_);
    parked_count_ = std::ssize(parked_);
  }
  for (auto& [done, status] : answered) std::move(done)(status);
  for (Task& task : unparked) std::move(task)();
}

bool WriteLog::NeedsCheckpoint() {
  const absl::MutexLock lock(mu_);
  return !broken_.ok() || bytes_ >= options_.max_bytes / 2;
}

absl::StatusOr<uint64_t> WriteLog::Cut() {
  Sync();
  const absl::MutexLock appending(append_mu_);
  const absl::MutexLock syncing(sync_mu_);
  // An empty file is kept, because one between two others would look like a lost one.
  if (file_ == nullptr || file_bytes_ > 0 || has_file_failed_) {
    SyncFile();  // A refused write may have left frames, which no position counts.
    const uint64_t number = file_number_ + 1;
    absl::StatusOr<File> file = File::Create(options_.folder / LogFileName(number));
    TD_RETURN_IF_ERROR(InFile(file.status(), number));
    file_ = std::make_unique<File>(*std::move(file));
    file_number_ = number;
    previous_file_bytes_ = std::exchange(file_bytes_, 0);
    has_file_failed_ = false;
  }
  const absl::MutexLock lock(mu_);
  cut_at_ = end_;
  was_broken_at_cut_ = !broken_.ok();
  return file_number_;
}

void WriteLog::EndCheckpoint(const absl::Status& outcome) {
  bool has_healed = false;
  {
    const absl::MutexLock appending(append_mu_);
    const absl::MutexLock lock(mu_);
    checkpoint_failure_ = outcome;
    if (outcome.ok()) {
      bytes_ = file_bytes_;
      synced_ = std::max(synced_, cut_at_);
      append_failure_ = absl::OkStatus();
      if (was_broken_at_cut_) broken_ = absl::OkStatus();
      has_healed = was_broken_at_cut_ && !is_starting_;
    }
    is_starting_ = false;
  }
  if (has_healed) log_.Write("writes are accepted again");
  Release();
}

}  // namespace tdserve
