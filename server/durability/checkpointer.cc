#include "server/durability/checkpointer.h"

#include <absl/time/clock.h>

#include "core/base/text.h"

namespace tdserve {
namespace {

std::string Since(absl::Time start) {
  return absl::FormatDuration(absl::Ceil(absl::Now() - start, absl::Milliseconds(1)));
}

}  // namespace

absl::Status Checkpointer::Start(const std::filesystem::path& path, c10::Device device,
                                 absl::Duration interval) {
  const absl::Time start = absl::Now();
  TD_ASSIGN_OR_RETURN(DataFolder folder, DataFolder::Open(path, device, store_.Now()));
  TD_ASSIGN_OR_RETURN(Store::Snapshot snapshot, folder.Load(store_.Now()));
  log_.Write("restored ", snapshot.names.size(), " names from ", path.string(), " in ",
             Since(start));
  store_.Restore(std::move(snapshot));
  // A full disk must not keep the stored data from being read.
  if (const absl::Status marked = folder.MarkInUse(); !marked.ok())
    log_.Write("a crash before the next checkpoint may make row ids repeat: ", marked.message());
  const absl::MutexLock lock(mu_);
  state_ = State{folder.as_of()};
  thread_ = std::jthread(
      [this, folder = std::move(folder), interval]() mutable { Run(std::move(folder), interval); });
  return absl::OkStatus();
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
    if (save) writes_ = DataFolder::Writes::kHaveEnded;
  }
  thread_.join();
  return status;
}

void Checkpointer::Run(DataFolder folder, absl::Duration interval) {
  while (true) {
    std::vector<Callback> requests;
    DataFolder::Writes writes{};
    {
      const absl::MutexLock lock(mu_);
      mu_.AwaitWithTimeout(absl::Condition(this, &Checkpointer::HasWork), interval);
      if (stopping_ && requests_.empty()) return;
      requests.swap(requests_);
      writes = writes_;
    }
    const Outcome outcome = Save(folder, writes);
    for (Callback& done : requests) std::move(done)(outcome);
  }
}

Checkpointer::Outcome Checkpointer::Save(DataFolder& folder, DataFolder::Writes writes) {
  const absl::Time start = absl::Now();
  const absl::Time as_of = store_.Now();
  Outcome outcome = CatchErrors([&] { return folder.Save(store_.TakeSnapshot(), as_of, writes); });
  if (!outcome.ok()) {
    outcome =
        Error(Reason::kCheckpointFailed, "the checkpoint failed: ", outcome.status().message());
    log_.Write(outcome.status().message());
  } else if (outcome->written_bytes > 0) {
    log_.Write("checkpoint of ", outcome->name_count, " names: wrote ",
               FormatBytes(outcome->written_bytes), " in ", Since(start));
  }
  const absl::MutexLock lock(mu_);
  state_ = State{folder.as_of(), outcome.status()};
  return outcome;
}

}  // namespace tdserve
