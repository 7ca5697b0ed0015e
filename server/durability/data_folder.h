#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

#include "core/base/file.h"
#include "server/durability/checkpoint_index.h"
#include "server/durability/queue_files.h"
#include "server/store/store.h"

namespace tdserve {

// A folder that holds one checkpoint: a file for each section of each name, and an index. Files are
// written once, under new names, and renaming the index into place commits them all. docs/files.md
// describes it. Not thread-safe.
class DataFolder {
 public:
  struct Saved {
    int64_t name_count = 0;
    int64_t written_bytes = 0;
  };

  // Whether any can come after a checkpoint.
  enum class Writes : uint8_t { kMayFollow, kHaveEnded };

  // Creates the folder if need be, and holds it against other servers. Failures name a file, and
  // leave everything in the folder as it was.
  static absl::StatusOr<DataFolder> Open(const std::filesystem::path& path, c10::Device device,
                                         absl::Time now);

  // What the checkpoint holds, without the names that have expired. Call it once, before Save.
  absl::StatusOr<Store::Snapshot> Load(absl::Time now);

  // Notes in the folder that writes may follow, so that the next start can tell a crash. Call it
  // after Load and before the first write. If it fails, the next Save makes up for it.
  absl::Status MarkInUse();

  // Makes `snapshot` the checkpoint, writing only the sections that have changed or whose files are
  // lost, and letting go of each name as it goes. On failure the earlier checkpoint stays; but a
  // name that the file format cannot hold keeps only itself at its earlier version.
  absl::StatusOr<Saved> Save(Store::Snapshot snapshot, absl::Time now, Writes writes);

  // The moment that the checkpoint reflects.
  absl::Time as_of() const { return as_of_; }

 private:
  // Tells, without reading it, that a file has been removed, cut or written to behind our back.
  struct Fingerprint {
    uintmax_t size = 0;
    std::filesystem::file_time_type modified;

    bool operator==(const Fingerprint&) const = default;
  };
  // The file that has a section's rows from `begin` on.
  struct SectionFile {
    CheckpointIndex::Part part;
    int64_t begin = 0;
    Fingerprint fingerprint;
  };
  // By the section's stamp and end.
  using SectionFiles = absl::flat_hash_map<std::pair<Sections::Stamp, int64_t>, SectionFile>;

  struct SavedQueues {
    absl::flat_hash_map<std::string, QueueFiles> by_name;
    absl::flat_hash_map<std::string, Fingerprint> fingerprints;  // By file.
  };

  // The file that has a replay buffer's state, as it was at that version and revision.
  struct ReplayFile {
    std::pair<uint64_t, uint64_t> as_of;
    CheckpointIndex::Part part;
    Fingerprint fingerprint;
  };
  using ReplayFiles = absl::flat_hash_map<std::string, ReplayFile>;  // By name.

  // What one checkpoint has done so far.
  struct Progress {
    SectionFiles files;
    SavedQueues queues;
    ReplayFiles replays;
    std::vector<std::string> new_files;
    int64_t written_bytes = 0;
  };

  DataFolder(std::filesystem::path path, File lock, c10::Device device)
      : path_(std::move(path)), lock_(std::move(lock)), device_(device) {}

  // That of a missing file equals no other's.
  Fingerprint FingerprintOf(std::string_view file) const;
  absl::StatusOr<CheckpointIndex> ReadIndex() const;
  absl::Status WriteIndex(const CheckpointIndex& index) const;
  absl::StatusOr<CheckpointIndex::Name> SaveName(const Version& version, Progress& progress) const;
  // The section starts at row `start` of the table.
  absl::StatusOr<SectionFile> SaveSection(const Table& table, const Sections::Section& section,
                                          int64_t start, Progress& progress) const;
  absl::StatusOr<CheckpointIndex::Part> SaveFile(const TensorDict& td, Progress& progress) const;
  absl::StatusOr<TensorDict> LoadFile(const CheckpointIndex::Part& part, c10::Device device) const;
  absl::StatusOr<CheckpointIndex::Queue> SaveQueue(const std::string& name, const Version& version,
                                                   Progress& progress) const;
  absl::Status LoadQueues(absl::Time now, NamedVersions& names);
  absl::StatusOr<CheckpointIndex::Part> SaveReplay(const std::string& name, uint64_t version,
                                                   const Store::SavedReplay& saved,
                                                   Progress& progress) const;
  absl::Status LoadReplay(const CheckpointIndex::Replay& entry, Version& version) const;
  void SkipLostIds(NamedVersions& names);
  absl::Status ReplaceIndex(CheckpointIndex index);
  absl::StatusOr<Saved> Commit(Store::Snapshot snapshot, absl::Time now, Writes writes);
  void RemoveUnusedFiles() const;

  std::filesystem::path path_;
  File lock_;
  c10::Device device_;     // The server's.
  CheckpointIndex index_;  // The last one that is known to be durable.
  Fingerprint index_fingerprint_;
  SectionFiles files_;
  SavedQueues queues_;
  ReplayFiles replays_;
  absl::Time as_of_;
  bool index_may_differ_ = false;  // From the one on disk, after a failure to write that.
};

}  // namespace tdserve
