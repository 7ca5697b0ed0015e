// The parts of the Store that let a name move to another server as it is.

#include <algorithm>

#include "core/base/names.h"
#include "server/store/write_turn.h"

namespace tdserve {

absl::StatusOr<Version> Store::ReadStored(std::string_view name) {
  TD_RETURN_IF_ERROR(CheckStoredName(name));
  const absl::StatusOr<Version> queue = ReadQueue(name);
  return queue.ok() ? queue : Read(name);
}

uint64_t Store::RevisionOf(const Version& version) {
  const uint64_t of_replay = version.replay != nullptr ? version.replay->replay_.revision() : 0;
  return (of_replay * 2) + (version.locked ? 1 : 0);
}

absl::StatusOr<uint64_t> Store::ReadRevision(std::string_view name) {
  const WriteTurn turn(*this, {name});
  TD_ASSIGN_OR_RETURN(const Version version, ReadStored(name));
  return RevisionOf(version);
}

absl::StatusOr<Store::Exported> Store::Export(std::string_view name) {
  const WriteTurn turn(*this, {name});
  TD_ASSIGN_OR_RETURN(const Version version, ReadStored(name));
  Exported exported{.version = version, .revision = RevisionOf(version)};
  if (version.replay != nullptr) {
    TD_ASSIGN_OR_RETURN(exported.replay_state, version.replay->replay_.Save());
  }
  return exported;
}

absl::Status Store::CheckImport(std::string_view name) {
  TD_RETURN_IF_ERROR(CheckStoredName(name));
  const absl::MutexLock lock(mu_);
  const Record* record = Find(name);
  return record != nullptr ? CheckVersion(0, record->version) : CheckRoomForName(name);
}

absl::StatusOr<uint64_t> Store::Import(std::string_view name, Version version) {
  Record expired;  // Declared before the lock, so that it is freed after it.
  const WriteTurn turn(*this, {name});
  TD_RETURN_IF_ERROR(CheckImport(name));
  const uint64_t revision = RevisionOf(version);
  const auto record = [&](uint64_t unused_version) {
    return version.is_durable ? CommitRecorder::Record(
                                    {.name = name, .version = unused_version, .new_names = {name}})
                              : absl::OkStatus();
  };
  TD_RETURN_IF_ERROR(Admit({name}, record).status());
  const absl::MutexLock lock(mu_);
  last_version_ = std::max(last_version_, version.number);
  expired = Install(name, RecordOf(std::move(version)));
  Wake(name, records_.at(name));
  return revision;
}

}  // namespace tdserve
