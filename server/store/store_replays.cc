// The parts of the Store that keep replay buffers in step with their names.

#include "core/base/names.h"
#include "server/store/write_turn.h"

namespace tdserve {

absl::StatusOr<Version> Store::ReadReplay(std::string_view name) {
  TD_ASSIGN_OR_RETURN(Version version, Read(name));
  if (version.replay == nullptr)
    return Error(Reason::kWrongType, "it is a plain tensordict, and not a replay buffer");
  return version;
}

NamedVersions Store::ListReplays() {
  NamedVersions replays;
  const absl::MutexLock lock(mu_);
  for (const std::string& name : replay_names_)
    replays.emplace_back(name, VersionOf(records_.at(name)));
  return replays;
}

absl::Status Store::MakeReplay(std::string_view name, Replay replay, std::optional<bool> durable) {
  TD_RETURN_IF_ERROR(CheckStoredName(name));
  const WriteTurn turn(*this, {name});
  const absl::StatusOr<Version> old = Read(name);
  if (old.ok()) TD_RETURN_IF_ERROR(CheckDurable(durable, *old));
  if (old.ok() && old->expires != absl::InfiniteFuture())
    return Error(Reason::kInvalidValue, "a name with a time to live cannot become a replay buffer");
  TD_ASSIGN_OR_RETURN(PreparedWrite write, StartUpdate(name, Change::kAppend, std::nullopt));
  if (write.replaces_until) write.is_durable = durable.value_or(true);
  const int64_t max_rows = replay.settings().max_rows;
  if (!write.replaces_until)
    TD_RETURN_IF_ERROR(write.content.CheckHasRows("make a replay buffer of"));
  if (write.content.rows() > max_rows)
    return Error(Reason::kInvalidValue, "it has ", write.content.rows(), " rows, and max_rows is ",
                 max_rows);
  write.content.set_max_rows(max_rows);
  TD_ASSIGN_OR_RETURN(const Replay::Change change, replay.Prepare(write.content, {}));
  replay.Apply(change);
  auto live = std::make_shared<LiveReplay>(std::move(replay));
  TD_RETURN_IF_ERROR(Commit({&write, 1}).status());
  const absl::MutexLock lock(mu_);
  records_.at(name).replay = std::move(live);
  replay_names_.emplace(name);
  return absl::OkStatus();
}

absl::Status Store::UseReplay(std::string_view name,
                              absl::FunctionRef<absl::Status(const Version&, Replay&)> use) {
  const WriteTurn turn(*this, {name});
  TD_ASSIGN_OR_RETURN(const Version version, ReadReplay(name));
  TD_RETURN_IF_ERROR(use(version, version.replay->replay_));
  version.replay->PublishCounts();
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Store::CommitEdited(absl::Span<PreparedWrite> writes,
                                             absl::Span<const double> priorities) {
  const std::shared_ptr<LiveReplay>& live = writes[0].replay;
  if (live == nullptr) return Commit(writes);
  TD_ASSIGN_OR_RETURN(const Replay::Change change, CatchErrors([&] {
                        return live->replay_.Prepare(writes[0].content, priorities);
                      }));
  TD_ASSIGN_OR_RETURN(const uint64_t version, Commit(writes));
  live->replay_.Apply(change);
  live->PublishCounts();
  return version;
}

}  // namespace tdserve
