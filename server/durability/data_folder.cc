#include "server/durability/data_folder.h"

#include <algorithm>

#include <ATen/ops/from_blob.h>
#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include "core/base/names.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "proto/files/checksum.h"
#include "proto/files/sealed_file.h"
#include "server/durability/log_file.h"

namespace tdserve {
namespace {

constexpr std::string_view kIndexName = "checkpoint.json";
constexpr std::string_view kExtension = ".safetensors";
constexpr size_t kFileIdDigits = 32;  // As RandomId makes them.

// More ids than a name can give out between two checkpoints: ten million rows a second for a day.
constexpr int64_t kIdsSkippedAfterCrash = int64_t{1} << 40;

// Only such files are ever read or removed.
bool IsSectionFile(std::string_view name) {
  return absl::ConsumeSuffix(&name, kExtension) && name.size() == kFileIdDigits &&
         std::ranges::all_of(name, absl::ascii_isxdigit);
}

std::vector<std::string> FilesOf(const CheckpointIndex::Queue& queue) {
  std::vector<std::string> files = {queue.state.file};
  for (const CheckpointIndex::Part& part : queue.cells) files.push_back(part.file);
  return files;
}

}  // namespace

absl::StatusOr<DataFolder> DataFolder::Open(const std::filesystem::path& path, c10::Device device,
                                            absl::Time now) {
  TD_ASSIGN_OR_RETURN(File lock, WithContext(File::LockFolder(path), Escape(path.string())));
  DataFolder folder(path, std::move(lock), device);
  // A new folder gets its index before any data, so data without an index is a loss.
  const auto is_ours = [](const std::string& name) {
    return name == kIndexName || IsSectionFile(name);
  };
  if (std::error_code error; !std::filesystem::exists(path / kIndexName, error) && !error &&
                             std::ranges::none_of(File::NamesIn(path), is_ours) &&
                             ListLogFiles(path).empty())
    TD_RETURN_IF_ERROR(folder.WriteIndex({.saved_at = now}));
  TD_ASSIGN_OR_RETURN(folder.index_, folder.ReadIndex());
  folder.index_fingerprint_ = folder.FingerprintOf(kIndexName);
  return folder;
}

DataFolder::Fingerprint DataFolder::FingerprintOf(std::string_view file) const {
  std::error_code ignored;  // Both calls then give values that no file has.
  return {std::filesystem::file_size(path_ / file, ignored),
          std::filesystem::last_write_time(path_ / file, ignored)};
}

absl::StatusOr<CheckpointIndex> DataFolder::ReadIndex() const {
  const std::filesystem::path path = path_ / kIndexName;
  TD_ASSIGN_OR_RETURN(const std::string text,
                      WithContext(File::Read(path, INT64_MAX), Escape(path.string())));
  return WithContext(CheckpointIndex::Parse(text), Escape(path.string()));
}

absl::Status DataFolder::WriteIndex(const CheckpointIndex& index) const {
  const std::filesystem::path path = path_ / kIndexName;
  return WithContext(
      File::Replace(path, [&](const File& file) { return file.WriteAt(0, index.Serialize()); }),
      Escape(path.string()));
}

absl::StatusOr<Store::Snapshot> DataFolder::Load(absl::Time now) {
  Store::Snapshot snapshot{.last_version = index_.last_version};
  absl::flat_hash_map<std::string, Table::Saved> loaded;  // Names may share a file.
  for (const auto& [name, entry] : index_.names) {
    if (entry.expires <= now && !index_.log) continue;
    std::vector<Table::Saved> sections;
    for (const CheckpointIndex::Part& part : entry.parts) {
      const auto [found, is_new] = loaded.try_emplace(part.file);
      Table::Saved& whole = found->second;
      if (is_new) {
        TD_ASSIGN_OR_RETURN(whole.td,
                            WithContext(LoadFile(part, entry.on_host ? c10::kCPU : device_),
                                        "restoring " + Quote(name)));
        whole.stamp = Sections::NewStamp();
        files_[{whole.stamp, RowCount(whole.td)}] = {part, 0, FingerprintOf(part.file)};
      }
      sections.push_back({whole.td, part.dropped_rows, whole.stamp});
    }
    TD_ASSIGN_OR_RETURN(Table table,
                        WithContext(Table::Restore(sections, entry.ids, entry.max_rows),
                                    "restoring " + Quote(name)));
    index_.highest_row_id = std::max(index_.highest_row_id, table.next_id());
    snapshot.names.emplace_back(name, Version{std::move(table), entry.version, entry.locked,
                                              entry.expires, NameMetadata::Of(entry.metadata)});
  }
  for (auto& [name, version] : snapshot.names) {
    if (const auto& replay = index_.names.at(name).replay)
      TD_RETURN_IF_ERROR(WithContext(LoadReplay(*replay, version), "restoring " + Quote(name)));
  }
  TD_RETURN_IF_ERROR(LoadQueues(now, snapshot.names));
  as_of_ = now;
  RemoveUnusedFiles();
  return snapshot;
}

absl::StatusOr<TensorDict> DataFolder::LoadFile(const CheckpointIndex::Part& part,
                                                c10::Device device) const {
  if (!IsSectionFile(part.file))
    return Malformed(Escape((path_ / kIndexName).string()), ": it lists ", Quote(part.file));
  return LoadSealed(path_ / part.file, device, part.seal);
}

absl::Status DataFolder::LoadQueues(absl::Time now, NamedVersions& names) {
  const auto load = [&](const CheckpointIndex::Part& part, c10::Device device) {
    absl::StatusOr<TensorDict> td = LoadFile(part, device);
    if (td.ok()) queues_.fingerprints[part.file] = FingerprintOf(part.file);
    return td;
  };
  for (const auto& [name, entry] : index_.queues) {
    TD_ASSIGN_OR_RETURN(Queue queue,
                        WithContext(queues_.by_name[name].Restore(entry, device_, now, load),
                                    "restoring " + Quote(name)));
    names.emplace_back(name, Version{.number = entry.version,
                                     .queue = std::make_shared<LiveQueue>(std::move(queue))});
    queues_.owners[name] = names.back().second.queue;
  }
  return absl::OkStatus();
}

absl::Status DataFolder::LoadReplay(const CheckpointIndex::Replay& entry, Version& version) const {
  TD_ASSIGN_OR_RETURN(Replay replay, Replay::Create(entry.settings));
  TD_ASSIGN_OR_RETURN(const TensorDict state, LoadFile(entry.state, c10::kCPU));
  TD_RETURN_IF_ERROR(WithContext(replay.Restore(state, version.content), entry.state.file));
  version.replay = std::make_shared<LiveReplay>(std::move(replay));
  return absl::OkStatus();
}

absl::StatusOr<CheckpointIndex::Part> DataFolder::SaveReplay(const std::string& name,
                                                             const Version& version,
                                                             const Store::SavedReplay& saved,
                                                             Progress& progress) const {
  TD_RETURN_IF_ERROR(saved.state.status());
  ReplayFile file{.owner = version.replay, .as_of = {version.number, saved.revision}};
  const auto known = replays_.find(name);
  if (known != replays_.end() && known->second.owner.lock() == version.replay &&
      known->second.as_of == file.as_of &&
      known->second.fingerprint == FingerprintOf(known->second.part.file)) {
    file = known->second;
  } else {
    TD_ASSIGN_OR_RETURN(file.part, SaveFile(*saved.state, progress));
    file.fingerprint = FingerprintOf(file.part.file);
  }
  return (progress.replays[name] = std::move(file)).part;
}

absl::StatusOr<v1::KeptReplies> DataFolder::LoadReplies(const CheckpointIndex::Log& log) const {
  TD_ASSIGN_OR_RETURN(const TensorDict td, LoadFile(log.replies, c10::kCPU));
  TD_ASSIGN_OR_RETURN(const at::Tensor bytes, td.GetTensor("replies"));
  v1::KeptReplies replies;
  if (replies.ParseFromString(
          std::string_view(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes())))
    return replies;
  return Malformed(Escape((path_ / log.replies.file).string()), ": it has no replies");
}

absl::StatusOr<CheckpointIndex::Log> DataFolder::SaveLogCut(const LogCut& cut,
                                                            Progress& progress) const {
  std::string bytes = cut.replies.SerializeAsString();
  RepliesFile& file = progress.replies = replies_;
  if (const uint64_t hash = HashOf(bytes);
      hash != file.hash || file.fingerprint != FingerprintOf(file.part.file)) {
    TD_ASSIGN_OR_RETURN(
        const TensorDict td,
        TensorDict::FromEntries(
            {{"replies", at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)}}));
    TD_ASSIGN_OR_RETURN(const CheckpointIndex::Part part, SaveFile(td, progress));
    file = {hash, part, FingerprintOf(part.file)};
  }
  return CheckpointIndex::Log{cut.first_file, cut.lineage, file.part};
}

// One name can be given the ids of another, so all skip past the highest of any.
void DataFolder::SkipLostIds(Store& store) {
  bool has_tables = false;
  for (const auto& [name, version] : store.List("", SIZE_MAX)) {
    has_tables |= version.queue == nullptr;
    index_.highest_row_id = std::max(index_.highest_row_id, version.content.next_id());
  }
  const int64_t next_id = index_.highest_row_id + kIdsSkippedAfterCrash;
  if (!has_tables || !CountElements({2 * next_id}).ok()) return;  // Or none would be left to give.
  index_.highest_row_id = next_id;
  store.SkipRowIdsTo(next_id);
  for (auto& [name, entry] : index_.names) entry.ids.min_next = next_id;  // For MarkInUse.
  index_may_differ_ = true;
}

absl::Status DataFolder::MarkInUse() {
  CheckpointIndex index = index_;
  index.may_lack_writes = true;
  return ReplaceIndex(std::move(index));
}

absl::Status DataFolder::ReplaceIndex(CheckpointIndex index) {
  if (index.names == index_.names && index.queues == index_.queues && index.log == index_.log &&
      index.may_lack_writes == index_.may_lack_writes && !index_may_differ_ &&
      index_fingerprint_ == FingerprintOf(kIndexName)) {
    return absl::OkStatus();
  }
  index_may_differ_ = true;
  TD_RETURN_IF_ERROR(WriteIndex(index));
  index_may_differ_ = false;
  index_ = std::move(index);
  index_fingerprint_ = FingerprintOf(kIndexName);
  return absl::OkStatus();
}

absl::StatusOr<DataFolder::SectionFile> DataFolder::SaveSection(const Table& table,
                                                                const Sections::Section& section,
                                                                int64_t start,
                                                                Progress& progress) const {
  for (const SectionFiles* known : {&std::as_const(progress.files), &files_}) {
    const auto found = known->find({section.stamp, section.end});
    if (found == known->end()) continue;
    const SectionFile& file = found->second;
    if (file.begin <= section.begin && file.fingerprint == FingerprintOf(file.part.file))
      return file;
  }
  TD_ASSIGN_OR_RETURN(const TensorDict rows, table.ReadRows(start, section.rows()));
  TD_ASSIGN_OR_RETURN(const CheckpointIndex::Part part, SaveFile(rows, progress));
  return SectionFile{part, section.begin, FingerprintOf(part.file)};
}

absl::StatusOr<CheckpointIndex::Part> DataFolder::SaveFile(const TensorDict& td,
                                                           Progress& progress) const {
  CheckpointIndex::Part part{.file = absl::StrCat(RandomId(), kExtension)};
  TD_ASSIGN_OR_RETURN(
      part.seal,
      SaveSealed(td, path_ / part.file, {.durable = File::Durable::kAfterSyncAll, .ties = true}));
  progress.new_files.push_back(part.file);
  progress.written_bytes += static_cast<int64_t>(FingerprintOf(part.file).size);
  return part;
}

absl::StatusOr<CheckpointIndex::Queue> DataFolder::SaveQueue(const std::string& name,
                                                             const Version& version,
                                                             Store::Snapshot& snapshot,
                                                             Progress& progress) const {
  auto at_cut = snapshot.queues.extract(name);
  const auto read = [&] { return at_cut ? std::move(at_cut.mapped()) : version.queue->Save(); };
  const auto owner = queues_.owners.find(name);
  const bool is_known = owner != queues_.owners.end() && owner->second.lock() == version.queue;
  QueueFiles files = is_known ? queues_.by_name.at(name) : QueueFiles();
  const auto save = [&](const TensorDict& td) { return SaveFile(td, progress); };
  const auto is_intact = [&](const CheckpointIndex::Part& part) {
    const auto found = queues_.fingerprints.find(part.file);
    return found != queues_.fingerprints.end() && found->second == FingerprintOf(part.file);
  };
  TD_ASSIGN_OR_RETURN(CheckpointIndex::Queue entry,
                      files.Save(read, version.number, {save, is_intact}));
  for (const std::string& file : FilesOf(entry))
    progress.queues.fingerprints[file] = FingerprintOf(file);
  progress.queues.by_name[name] = std::move(files);
  progress.queues.owners[name] = version.queue;
  return entry;
}

absl::StatusOr<CheckpointIndex::Name> DataFolder::SaveName(const Version& version,
                                                           Progress& progress) const {
  const Table& table = version.content;
  CheckpointIndex::Name entry{
      .version = version.number,
      .locked = version.locked,
      .expires = version.expires,
      .on_host = !device_.is_cpu() && table.device() == c10::Device(c10::kCPU),
      .ids = table.ids().value_or(RowIds()),
      .max_rows = table.max_rows()};
  if (version.metadata != nullptr) entry.metadata = version.metadata->items;
  int64_t start = 0;
  for (const Sections::Section& section : table.ListSections()) {
    TD_ASSIGN_OR_RETURN(SectionFile file, SaveSection(table, section, start, progress));
    file.part.dropped_rows = section.begin - file.begin;
    entry.parts.push_back(file.part);
    progress.files[{section.stamp, section.end}] = std::move(file);
    start += section.rows();
  }
  return entry;
}

absl::StatusOr<DataFolder::Saved> DataFolder::Commit(Store::Snapshot snapshot, absl::Time now,
                                                     Writes writes, const LogCut* cut) {
  CheckpointIndex index{.last_version = snapshot.last_version,
                        .highest_row_id = index_.highest_row_id,
                        .saved_at = now};
  Progress progress;
  absl::Status left_behind;
  // Queues come first, because unlike a table's version they go on changing while they wait.
  for (const auto& [name, version] : snapshot.names) {
    if (version.queue == nullptr) continue;
    TD_ASSIGN_OR_RETURN(
        index.queues[name],
        WithContext(SaveQueue(name, version, snapshot, progress), "saving " + Quote(name)));
  }
  for (auto& [name, version] : snapshot.names) {
    if (version.queue != nullptr) continue;
    index.highest_row_id = std::max(index.highest_row_id, version.content.next_id());
    std::optional<CheckpointIndex::Replay> replay;
    if (version.replay != nullptr) {
      replay.emplace(version.replay->settings());
      TD_ASSIGN_OR_RETURN(
          replay->state, WithContext(SaveReplay(name, version, snapshot.replays.at(name), progress),
                                     "saving " + Quote(name)));
    }
    absl::StatusOr<CheckpointIndex::Name> entry =
        WithContext(SaveName(std::exchange(version, {}), progress), "saving " + Quote(name));
    if (entry.ok()) {
      entry->replay = std::move(replay);
      index.names[name] = *std::move(entry);
      continue;
    }
    // The log after the cut could not be redone on an earlier version.
    if (ReasonOf(entry.status()) != Reason::kLimitExceeded || cut != nullptr) return entry.status();
    left_behind.Update(entry.status());
    if (const auto earlier = index_.names.find(name); earlier != index_.names.end())
      index.names.insert(*earlier);
  }
  if (cut != nullptr) {
    TD_ASSIGN_OR_RETURN(index.log, SaveLogCut(*cut, progress));
  }
  // The index must not be durable before the files that it names.
  if (!progress.new_files.empty()) {
    TD_RETURN_IF_ERROR(
        WithContext(File::SyncAll(path_, progress.new_files), Escape(path_.string())));
  }
  index.may_lack_writes = writes == Writes::kMayBeLost || !left_behind.ok();
  TD_RETURN_IF_ERROR(ReplaceIndex(std::move(index)));
  files_ = std::move(progress.files);
  queues_ = std::move(progress.queues);
  replays_ = std::move(progress.replays);
  replies_ = std::move(progress.replies);
  for (const uint64_t number : ListLogFiles(path_)) {
    std::error_code ignored;  // The next checkpoint tries again.
    if (cut == nullptr || number < cut->first_file)
      std::filesystem::remove(path_ / LogFileName(number), ignored);
  }
  TD_RETURN_IF_ERROR(left_behind);
  as_of_ = now;
  return Saved{.name_count = std::ssize(index_.names) + std::ssize(index_.queues),
               .written_bytes = progress.written_bytes};
}

absl::StatusOr<DataFolder::Saved> DataFolder::Save(Store::Snapshot snapshot, absl::Time now,
                                                   Writes writes, const LogCut* cut) {
  absl::StatusOr<Saved> saved =
      CatchErrors([&] { return Commit(std::move(snapshot), now, writes, cut); });
  RemoveUnusedFiles();
  return saved;
}

void DataFolder::RemoveUnusedFiles() const {
  absl::flat_hash_set<std::string> used;
  const auto keep_files_of = [&](const CheckpointIndex& index) {
    for (const auto& [name, entry] : index.names) {
      for (const CheckpointIndex::Part& part : entry.parts) used.insert(part.file);
      if (entry.replay) used.insert(entry.replay->state.file);
    }
    for (const auto& [name, entry] : index.queues) {
      for (std::string& file : FilesOf(entry)) used.insert(std::move(file));
    }
    if (index.log) used.insert(index.log->replies.file);
  };
  keep_files_of(index_);
  for (const auto& [stamp, file] : files_) used.insert(file.part.file);
  if (index_may_differ_) {
    const absl::StatusOr<CheckpointIndex> on_disk = ReadIndex();
    if (!on_disk.ok()) return;
    keep_files_of(*on_disk);
  }
  for (const std::string& name : File::NamesIn(path_)) {
    std::error_code ignored;  // The next checkpoint tries again.
    if (File::IsLeftover(name) || (IsSectionFile(name) && !used.contains(name)))
      std::filesystem::remove(path_ / name, ignored);
  }
}

}  // namespace tdserve
