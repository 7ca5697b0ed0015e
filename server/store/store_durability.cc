// The parts of the Store that checkpoints and the write-ahead log need.

#include <algorithm>
#include <list>
#include <ranges>

#include "core/base/names.h"
#include "server/store/write_turn.h"

namespace tdserve {

absl::StatusOr<uint64_t> Store::Admit(absl::Span<const std::string_view> names,
                                      absl::FunctionRef<absl::Status(uint64_t)> record) {
  uint64_t first_version = 0;
  {
    const absl::MutexLock lock(mu_);
    for (const std::string_view name : names) TD_RETURN_IF_ERROR(CheckRoomForName(name));
    // An expired record is absent, but counts. So a commit that is in the log cannot be refused.
    for (const std::string_view name : names) {
      if (!records_.contains(name)) records_[name].expires = absl::InfinitePast();
    }
    first_version = last_version_ + 1;
    last_version_ += names.size();
  }
  const absl::Status recorded = record(first_version);
  if (recorded.ok()) return first_version;
  const absl::MutexLock lock(mu_);
  for (const std::string_view name : names) {
    if (records_.at(name).version == 0) records_.erase(name);
  }
  return recorded;
}

absl::Status Store::RecordWrites(absl::Span<const PreparedWrite> writes, uint64_t first_version) {
  using Source = CommitRecorder::Source;
  // Rows that come from a name which is not durable can only be recorded as they arrive.
  const bool is_second = !writes[0].is_durable && writes.size() > 1;
  const PreparedWrite& write = writes[is_second ? 1 : 0];
  if (!write.is_durable && write.source != Source::kRemoval) return absl::OkStatus();
  CommitRecorder::Commit commit{
      .name = write.name, .version = first_version + (is_second ? 1 : 0), .source = write.source};
  for (const PreparedWrite& each : writes) {
    if (each.replaces_until) commit.new_names.push_back(each.name);
  }
  if (write.replay != nullptr) commit.sampled_rows = write.replay->replay_.Count().sampled;
  if (write.source == Source::kRequest) return CommitRecorder::Record(commit);
  const Version content{.content = write.content,
                        .expires = write.replaces_until.value_or(absl::InfiniteFuture()),
                        .metadata = write.metadata};
  commit.content = &content;
  return CommitRecorder::Record(commit);
}

absl::Status Store::RecordChange(const CommitRecorder::Commit& commit) {
  {
    const absl::MutexLock lock(mu_);
    if (!records_.at(commit.name).is_durable) return absl::OkStatus();
  }
  return CommitRecorder::Record(commit);
}

absl::StatusOr<uint64_t> Store::RecordQueueChange(std::string_view name,
                                                  std::optional<Queue::Held> lease) {
  return Admit({name}, [&](uint64_t version) {
    return RecordChange({.name = name, .version = version, .lease = std::move(lease)});
  });
}

Store::Snapshot Store::ListDurable(Moment moment) {
  Snapshot snapshot{.last_version = last_version_};
  const absl::Time now = moment == Moment::kCutOfLog ? absl::InfinitePast() : options_.clock();
  for (const auto& [name, record] : records_) {
    if (record.is_durable && record.expires > now)
      snapshot.names.emplace_back(name, VersionOf(record));
  }
  return snapshot;
}

// A Replay is changed in place, so it must stand still from the moment at which its table is listed
// until it has been copied. Writers never wait for one turn while they hold another, so taking many
// here cannot deadlock, as long as only one snapshot is taken at a time.
Store::Snapshot Store::TakeSnapshot(Moment moment) {
  const absl::MutexLock one_at_a_time(snapshot_mu_);
  absl::btree_set<std::string> held;
  std::list<std::string> names;  // A turn refers to its name.
  std::list<WriteTurn> turns;
  Snapshot snapshot;
  for (size_t taken = 0;; taken = turns.size()) {
    {
      const absl::MutexLock lock(mu_);
      std::ranges::set_difference(replay_names_, held, std::back_inserter(names));
      if (names.size() == taken) {
        snapshot = ListDurable(moment);
        break;
      }
    }
    for (const std::string& name : names | std::views::drop(taken)) {
      turns.emplace_back(*this, std::initializer_list<std::string_view>{name});
      held.insert(name);
    }
  }
  for (const auto& [name, version] : snapshot.names) {
    if (version.queue != nullptr && moment == Moment::kCutOfLog)
      snapshot.queues.emplace(name, version.queue->Save());
    if (version.replay == nullptr) continue;
    const Replay& replay = version.replay->replay_;
    snapshot.replays.emplace(
        name, SavedReplay{CatchErrors([&] { return replay.Save(); }), replay.revision()});
  }
  return snapshot;
}

void Store::Restore(Snapshot snapshot) {
  const absl::MutexLock lock(mu_);
  last_version_ = std::max(last_version_, snapshot.last_version);
  for (auto& [name, version] : snapshot.names) Install(name, RecordOf(std::move(version)));
}

absl::Status Store::Redo(uint64_t first_version, absl::FunctionRef<absl::Status()> write) {
  uint64_t highest_version = 0;
  {
    const absl::MutexLock lock(mu_);
    highest_version = last_version_;
    if (first_version > 0) last_version_ = first_version - 1;
  }
  is_redoing_ = true;
  const absl::Status status = CatchErrors(write);
  is_redoing_ = false;
  const absl::MutexLock lock(mu_);
  last_version_ = std::max(last_version_, highest_version);
  for (; result_count_ > 0; --result_count_) records_.erase(records_.lower_bound(kResultPrefix));
  return status;
}

void Store::FreeSpareRoom() {
  const absl::MutexLock lock(mu_);
  for (auto& [name, record] : records_) record.content.FreeSpareRoom();
}

void Store::SkipRowIdsTo(int64_t next_id) {
  const absl::MutexLock lock(mu_);
  for (auto& [name, record] : records_) {
    RowIds ids = record.content.ids().value_or(RowIds());
    ids.min_next = next_id;
    record.content.set_ids(std::move(ids));
    if (record.replay != nullptr) record.replay->replay_.SkipIdsTo(record.content.next_id());
  }
}

}  // namespace tdserve
