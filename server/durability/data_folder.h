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
#include "tdserve/v1/write_log.pb.h"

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

  // What a crash does to those that are acknowledged after a checkpoint.
  enum class Writes : uint8_t { kMayBeLost, kNoneIsLost };

  // Where a write-ahead log goes on after a checkpoint, and what must outlast its earlier files.
  struct LogCut {
    uint64_t first_file = 0;
    std::string lineage;
    v1::KeptReplies replies;
  };

  // Creates the folder if need be, and holds it against other servers. Failures name a file, and
  // leave everything in the folder as it was.
  static absl::StatusOr<DataFolder> Open(const std::filesystem::path& path, c10::Device device,
                                         absl::Time now);

  // What the checkpoint holds. It leaves out the names that have expired, unless a log follows that
  // may still need them. Call it once, before Save.
  absl::StatusOr<Store::Snapshot> Load(absl::Time now);

  const std::optional<CheckpointIndex::Log>& log() const { return index_.log; }
  absl::StatusOr<v1::KeptReplies> LoadReplies(const CheckpointIndex::Log& log) const;

  // Whether the last server may have given out row ids that the folder does not know of. If so, the
  // restored store must skip them.
  bool may_lack_writes() const { return index_.may_lack_writes; }
  void SkipLostIds(Store& store);

  // Notes in the folder that writes may follow, so that the next start can tell a crash. Call it
  // after Load and before the first write. If it fails, the next Save makes up for it.
  absl::Status MarkInUse();

  // Makes `snapshot` the checkpoint, writing only the sections that have changed or whose files are
  // lost, and letting go of each name as it goes. On failure the earlier checkpoint stays; but a
  // name that the file format cannot hold keeps only itself at its earlier version, unless there
  // is a `cut`. Success removes the log's files before that, or all of them.
  absl::StatusOr<Saved> Save(Store::Snapshot snapshot, absl::Time now, Writes writes,
                             const LogCut* cut = nullptr);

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
    // Whose files those are. An imported name may have the version of another that it replaces.
    absl::flat_hash_map<std::string, std::weak_ptr<LiveQueue>> owners;
    absl::flat_hash_map<std::string, Fingerprint> fingerprints;  // By file.
  };

  // The file that has a replay buffer's state, as it was at that version and revision.
  struct ReplayFile {
    std::weak_ptr<LiveReplay> owner;  // As for a queue.
    std::pair<uint64_t, uint64_t> as_of;
    CheckpointIndex::Part part;
    Fingerprint fingerprint;
  };
  using ReplayFiles = absl::flat_hash_map<std::string, ReplayFile>;  // By name.

  // The file that has the kept replies, whose bytes have that hash.
  struct RepliesFile {
    uint64_t hash = 0;
    CheckpointIndex::Part part;
    Fingerprint fingerprint;
  };

  // What one checkpoint has done so far.
  struct Progress {
    SectionFiles files;
    SavedQueues queues;
    ReplayFiles replays;
    RepliesFile replies;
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
                                                   Store::Snapshot& snapshot,
                                                   Progress& progress) const;
  absl::Status LoadQueues(absl::Time now, NamedVersions& names);
  absl::StatusOr<CheckpointIndex::Part> SaveReplay(const std::string& name, const Version& version,
                                                   const Store::SavedReplay& saved,
                                                   Progress& progress) const;
  absl::Status LoadReplay(const CheckpointIndex::Replay& entry, Version& version) const;
  absl::StatusOr<CheckpointIndex::Log> SaveLogCut(const LogCut& cut, Progress& progress) const;
  absl::Status ReplaceIndex(CheckpointIndex index);
  absl::StatusOr<Saved> Commit(Store::Snapshot snapshot, absl::Time now, Writes writes,
                               const LogCut* cut);
  void RemoveUnusedFiles() const;

  std::filesystem::path path_;
  File lock_;
  c10::Device device_;     // The server's.
  CheckpointIndex index_;  // The last one that is known to be durable.
  Fingerprint index_fingerprint_;
  SectionFiles files_;
  SavedQueues queues_;
  ReplayFiles replays_;
  RepliesFile replies_;
  absl::Time as_of_;
  bool index_may_differ_ = false;  // From the one on disk, after a failure to write that.
};

}  // namespace tdserve
