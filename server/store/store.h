#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/container/flat_hash_set.h>
#include <absl/functional/any_invocable.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include "core/table/table.h"
#include "server/store/commit_recorder.h"
#include "server/store/live_queue.h"
#include "server/store/live_replay.h"
#include "server/store/waitlists.h"

namespace tdserve {

// Text that was put with a name, such as a file's header.
struct NameMetadata {
  // Null if there are no items. Throws if the budget has no room for them.
  static std::shared_ptr<const NameMetadata> Of(std::map<std::string, std::string> items);

  std::map<std::string, std::string> items;
  MetadataCharge charge;
};

// Whether a name with this metadata, which may be null, is the manifest of published weights. The
// clients keep that format; the store only refuses the writes that would orphan the weights' parts.
bool MarksWeights(const std::shared_ptr<const NameMetadata>& metadata);

// What a name held at one moment. Later writes never change it.
struct Version {
  Table content;  // Read-only; see Table::Share.
  uint64_t number = 0;
  bool locked = false;
  absl::Time expires = absl::InfiniteFuture();
  std::shared_ptr<const NameMetadata> metadata;
  // If the name is a queue, that in place of `content`. Unlike the rest, it goes on changing.
  std::shared_ptr<LiveQueue> queue;
  // If the name is a replay buffer, that beside `content`. It goes on changing too.
  std::shared_ptr<LiveReplay> replay;
  bool is_durable = true;  // Whether the log and checkpoints have it. No result is.
};

using NamedVersions = std::vector<std::pair<std::string, Version>>;

// kVersionConflict if `expected` is set and is not `actual`, which is 0 for an absent name.
absl::Status CheckVersion(std::optional<uint64_t> expected, uint64_t actual);

// kInvalidValue if `durable` is set and the name is otherwise.
absl::Status CheckDurable(std::optional<bool> durable, const Version& version);

// Named, versioned tables and queues, and the expiring results made from them. Thread-safe.
//
// A write takes its names' turn and prepares their new content outside the lock. Committing that
// can only be refused for the number of names, or by the CommitRecorder. So writes to one name run
// one at a time, and readers never wait for one. A write blocks while another has its turn, which a
// server's do only for a checkpoint of a replay buffer, because WriteQueues has put them in order
// first.
class Store {
 public:
  struct Options {
    absl::Duration result_ttl = absl::Minutes(1);
    std::function<absl::Time()> clock;
  };
  struct PutOptions {
    std::optional<uint64_t> expected_version;
    absl::Duration ttl = absl::InfiniteDuration();
    std::shared_ptr<const NameMetadata> metadata;
    bool is_durable = true;
    bool is_own_content = false;        // Whether the name has these very rows already.
    std::optional<absl::Time> expires;  // In place of `ttl`.
  };
  enum class Change : uint8_t {
    kKeys,           // A lock blocks it.
    kAppend,         // Likewise, and an absent name starts empty.
    kOverwriteRows,  // A lock allows it.
    kWriteBack,      // As kKeys, but it depends on a result, so its request cannot redo it.
  };
  struct Condition {
    uint64_t newer_than = 0;
    int64_t min_rows = 0;
    bool takes_rows = false;  // If so, later takers are woken only for the rows that are left.
  };
  using Waiter = absl::AnyInvocable<void(Version) &&>;
  struct Counts {
    int64_t names = 0;
    int64_t results = 0;
    int64_t waiters = 0;
  };
  struct SavedReplay {
    absl::StatusOr<TensorDict> state;  // From Replay::Save.
    uint64_t revision = 0;
  };
  struct Exported {
    Version version;
    TensorDict replay_state;  // From Replay::Save, if it is one.
    uint64_t revision = 0;    // Stands for all that can change without a new version.
  };
  struct Snapshot {
    NamedVersions names;
    uint64_t last_version = 0;
    // Restore ignores these two.
    std::map<std::string, SavedReplay> replays;
    std::map<std::string, absl::StatusOr<SavedQueue>> queues;  // Only at the cut of a log.
  };
  enum class Moment : uint8_t {
    kAny,
    // No write is under way, and the log has all later ones. So it has the queues as they are now,
    // and names that have only just expired, in case the clock goes back.
    kCutOfLog,
  };

  explicit Store(Options options);

  absl::Time Now() const { return options_.clock(); }

  // kNameNotFound if absent, and kWrongType for a queue, as from all calls on tables. Renews a
  // result.
  absl::StatusOr<Version> Read(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  // The calls for queues. All but the first two are for the holder of the name's turn.
  absl::StatusOr<Version> ReadQueue(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);
  NamedVersions ListQueues() ABSL_LOCKS_EXCLUDED(mu_);
  // The name must be absent.
  absl::Status AddQueue(std::string_view name, std::shared_ptr<LiveQueue> queue, bool is_durable)
      ABSL_LOCKS_EXCLUDED(mu_);
  // Before a change that a restart must not undo, which may end `lease`. Returns its version.
  absl::StatusOr<uint64_t> RecordQueueChange(std::string_view name,
                                             std::optional<Queue::Held> lease)
      ABSL_LOCKS_EXCLUDED(mu_);
  // After any change: gives it that version or else a new one, and tells its waitlist.
  void NoteQueueChange(std::string_view name, std::optional<uint64_t> version = {})
      ABSL_LOCKS_EXCLUDED(mu_);
  Waitlists& waitlists() { return waitlists_; }

  // The calls for replay buffers, in store_replays.cc. Each fails as ReadReplay does, which gives
  // kWrongType for any other kind of name.
  absl::StatusOr<Version> ReadReplay(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);
  NamedVersions ListReplays() ABSL_LOCKS_EXCLUDED(mu_);
  // For a name that is absent or a plain tensordict, whose rows it keeps.
  absl::Status MakeReplay(std::string_view name, Replay replay, std::optional<bool> durable = {})
      ABSL_LOCKS_EXCLUDED(mu_);
  // Runs `use` in the name's turn, so that the Replay has just the rows of the version.
  absl::Status UseReplay(std::string_view name,
                         absl::FunctionRef<absl::Status(const Version&, Replay&)> use)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Whether Put or Update could start now, so that a doomed upload can be refused early. The second
  // returns the name's device, if it has one.
  absl::Status CheckPut(std::string_view name, const PutOptions& options) ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<std::optional<c10::Device>> CheckUpdate(std::string_view name, Change change,
                                                         std::optional<uint64_t> expected_version)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Creates or replaces, and returns the new version. The rows' ids follow those that the name has
  // used. kInvalidValue for a bad or reserved name.
  absl::StatusOr<uint64_t> Put(std::string_view name, const Table& content,
                               const PutOptions& options) ABSL_LOCKS_EXCLUDED(mu_);

  // Has `edit` change the content, commits it on success, and returns the new version. In a
  // replay buffer, appended rows get `priorities`, as for Replay::Prepare.
  absl::StatusOr<uint64_t> Update(std::string_view name, Change change,
                                  std::optional<uint64_t> expected_version,
                                  absl::FunctionRef<absl::Status(Table&)> edit,
                                  absl::Span<const double> priorities = {})
      ABSL_LOCKS_EXCLUDED(mu_);

  // As Update, and in the same commit the name `to` becomes what `take` returns, with its ids.
  absl::StatusOr<uint64_t> Move(std::string_view from, std::string_view to,
                                absl::FunctionRef<absl::StatusOr<Table>(Table&)> take)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Returns whether it was locked before.
  absl::StatusOr<bool> SetLocked(std::string_view name, bool locked) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Delete(std::string_view name, std::optional<uint64_t> expected_version)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Calls `waiter` once, with the first version that meets `condition`: now, or from the thread
  // that commits it. It runs under the store's lock, so it may only hand the version on. Returns an
  // id for CancelWait, which says whether it came before the call.
  uint64_t Await(std::string_view name, Condition condition, Waiter waiter)
      ABSL_LOCKS_EXCLUDED(mu_);
  bool CancelWait(std::string_view name, uint64_t id) ABSL_LOCKS_EXCLUDED(mu_);

  // What keeps the name from meeting `condition` now, such as "it has 3 of 8 rows".
  std::string DescribeShortfall(std::string_view name, const Condition& condition)
      ABSL_LOCKS_EXCLUDED(mu_);

  // For a taker that was woken and has not taken its rows: offers them to the others.
  void PassOn(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  // At most `limit` names that sort after `after`, without results.
  NamedVersions List(std::string_view after, size_t limit) ABSL_LOCKS_EXCLUDED(mu_);

  // The calls that move a name between servers, in store_moves.cc.
  // A stored name of any kind. Its queue goes on changing, but not without a new version.
  absl::StatusOr<Exported> Export(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);
  // kVersionConflict if the name exists.
  absl::Status CheckImport(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);
  // Makes a name with the very number of `version`, and returns its revision. Later writes get
  // higher numbers.
  absl::StatusOr<uint64_t> Import(std::string_view name, Version version) ABSL_LOCKS_EXCLUDED(mu_);
  // As in Exported.
  absl::StatusOr<uint64_t> ReadRevision(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  // The calls for checkpoints and the log, in store_durability.cc.
  // Every durable name at one moment. Calls on replay buffers wait for it.
  Snapshot TakeSnapshot(Moment moment = Moment::kAny) ABSL_LOCKS_EXCLUDED(mu_);
  // For the holder of an existing name's turn: CommitRecorder::Record, if the name is durable.
  absl::Status RecordChange(const CommitRecorder::Commit& commit) ABSL_LOCKS_EXCLUDED(mu_);
  // These four come before any other use, in this order.
  void Restore(Snapshot snapshot) ABSL_LOCKS_EXCLUDED(mu_);
  // Runs a write of the log, whose commit gets that version unless it is 0. Meanwhile no name is
  // expired and no write waits for room. The results that it makes are dropped.
  absl::Status Redo(uint64_t first_version, absl::FunctionRef<absl::Status()> write)
      ABSL_LOCKS_EXCLUDED(mu_);
  // No budget has limited the room that redone appends made, so it could keep all writes out.
  void FreeSpareRoom() ABSL_LOCKS_EXCLUDED(mu_);
  void SkipRowIdsTo(int64_t next_id) ABSL_LOCKS_EXCLUDED(mu_);
  bool is_redoing() const { return is_redoing_; }

  // kLimitExceeded unless this many more results are allowed. A call asks before it changes
  // anything.
  absl::Status CheckRoomForResults(int64_t count) ABSL_LOCKS_EXCLUDED(mu_);

  // Keeps `content` under a new reserved name, which it returns, with its source's `version`. Until
  // its first use, it lives at least for `unused_for`.
  absl::StatusOr<std::string> AddResult(const Table& content, uint64_t version,
                                        absl::Duration unused_for = {}) ABSL_LOCKS_EXCLUDED(mu_);
  // Likewise, with a time to live of its own. `end` follows its expiry, and passes if it is
  // released.
  struct LeasedResult {
    std::string name;
    std::shared_ptr<const LeaseEnd> end;
  };
  LeasedResult AddLeasedResult(const Table& content, uint64_t version, absl::Duration ttl)
      ABSL_LOCKS_EXCLUDED(mu_);
  std::vector<Table> Results() ABSL_LOCKS_EXCLUDED(mu_);
  absl::Duration result_ttl() const { return options_.result_ttl; }

  // These ignore a name that is not a live result's, and never wait for a write.
  void Renew(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);
  void Release(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  // Expired names are absent at once, but only this frees their memory and stops counting them.
  void RemoveExpired() ABSL_LOCKS_EXCLUDED(mu_);

  Counts Count() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Record {
    Table content;
    uint64_t version = 0;
    absl::Time expires = absl::InfiniteFuture();
    bool locked = false;
    std::shared_ptr<const NameMetadata> metadata;
    std::shared_ptr<LiveQueue> queue;
    std::shared_ptr<LiveReplay> replay;
    bool is_durable = true;
    // For a result.
    absl::Duration ttl;
    std::shared_ptr<LeaseEnd> lease_end;
  };
  // A name's next content, which has been checked and whose memory is allocated.
  struct PreparedWrite {
    std::string_view name;
    Table content;
    // If set, the name starts anew, without a lock and with this expiry and metadata.
    std::optional<absl::Time> replaces_until;
    std::shared_ptr<const NameMetadata> metadata;
    std::shared_ptr<LiveReplay> replay;  // If the name is one, and stays so.
    bool is_durable = true;
    CommitRecorder::Source source = CommitRecorder::Source::kRequest;
  };
  struct Waiting {
    Condition condition;
    Waiter waiter;
  };
  class WriteTurn;

  // Null if absent or expired. Renews a result.
  Record* Find(std::string_view name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Null for a name that an append would create.
  absl::StatusOr<Record*> FindToUpdate(std::string_view name, Change change,
                                       std::optional<uint64_t> expected_version)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // These five are for the holder of the names' WriteTurn.
  // Takes room and a version for each name, and has `record` run with the first, which it returns.
  // After success nothing can refuse the commit, and it must follow.
  absl::StatusOr<uint64_t> Admit(absl::Span<const std::string_view> names,
                                 absl::FunctionRef<absl::Status(uint64_t)> record)
      ABSL_LOCKS_EXCLUDED(mu_);
  // A write of the name's present content, for the caller to change.
  absl::StatusOr<PreparedWrite> StartUpdate(std::string_view name, Change change,
                                            std::optional<uint64_t> expected_version)
      ABSL_LOCKS_EXCLUDED(mu_);
  // Makes all visible at once, unless Admit refuses. Returns the first's version.
  absl::StatusOr<uint64_t> Commit(absl::Span<PreparedWrite> writes) ABSL_LOCKS_EXCLUDED(mu_);
  // As Commit, where the first write came from StartUpdate. Its replay buffer follows, or refuses.
  absl::StatusOr<uint64_t> CommitEdited(absl::Span<PreparedWrite> writes,
                                        absl::Span<const double> priorities)
      ABSL_LOCKS_EXCLUDED(mu_);
  // Frees what the name's dropped and overwritten rows still hold.
  void Compact(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  static absl::Status RecordWrites(absl::Span<const PreparedWrite> writes, uint64_t first_version);
  Snapshot ListDurable(Moment moment) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Wake(std::string_view name, const Record& record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckRoomForName(std::string_view name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void SetExpiry(Record& record, absl::Time expires) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  static Version VersionOf(const Record& record);
  static Record RecordOf(Version version);
  // These two are for the holder of the name's WriteTurn.
  absl::StatusOr<Version> ReadStored(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);
  static uint64_t RevisionOf(const Version& version);
  // Makes `record` all that the name is, and returns what it was.
  Record Install(std::string_view name, Record record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Options options_;
  Waitlists waitlists_;
  bool is_redoing_ = false;  // Only while one thread has the store to itself.
  absl::Mutex snapshot_mu_ ABSL_ACQUIRED_BEFORE(mu_);
  absl::Mutex mu_;
  absl::btree_map<std::string, Record> records_ ABSL_GUARDED_BY(mu_);
  absl::btree_set<std::string> queue_names_ ABSL_GUARDED_BY(mu_);
  absl::btree_set<std::string> replay_names_ ABSL_GUARDED_BY(mu_);
  int64_t result_count_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Time no_expiry_before_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  absl::btree_map<std::string, absl::btree_map<uint64_t, Waiting>> waiting_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_set<std::string> being_written_ ABSL_GUARDED_BY(mu_);
  absl::CondVar write_ended_;
  uint64_t last_version_ ABSL_GUARDED_BY(mu_);
  uint64_t last_wait_id_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tdserve
