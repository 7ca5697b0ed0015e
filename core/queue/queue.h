#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/queue/ready_index.h"

namespace tdserve {

// When a lease ends unless it is renewed. Any thread may renew it, without the queue's lock.
using LeaseEnd = std::atomic<int64_t>;  // In microseconds since 1970.

// A queue as a checkpoint has it; see queue_saved.cc.
struct SavedQueue {
  // A chunk, and the positions in it of the cells that count.
  struct LiveChunk {
    size_t column = 0;
    std::shared_ptr<const LogChunk> chunk;
    std::vector<int64_t> rows;
    int64_t weight = 0;
  };

  QueueSettings settings;
  bool is_finished = false;
  TensorDict state;  // On the host: the columns' forms, and each row's id and progress.
  std::vector<LiveChunk> chunks;
};

// Rows with keys, whose columns arrive at different times, and which each of some consumers is
// given until it acknowledges them. docs/queues.md has the rules.
//
// A RowStore holds the rows. For each consumer there is a ReadyIndex for each shape of take that it
// has lately made, and a lease for each take whose rows it has not given back.
//
// A change has two steps. A const method checks it and makes all that it needs, and a second
// method, which cannot fail, applies that. Nothing else may change the queue between the two. The
// const methods may run on many threads at once, and throw what libtorch throws.
class Queue {
 public:
  enum class Writing : uint8_t { kAppend, kUpdate, kUpdateOrCreate };
  // kUndelivered is a release that does not count towards `max_deliveries`.
  enum class Ending : uint8_t { kAcknowledge, kRelease, kReject, kUndelivered };

  // For a write that is redone after a restart, when the takes that let it in are no longer known.
  enum class Room : uint8_t { kWaitFor, kWasGiven };

  struct RowWrite {
    std::vector<std::pair<RowId, Datum>> new_rows;  // With their keys.
    std::vector<RowId> old_rows;
    std::vector<ColumnWrite> columns;
    int64_t skipped_count = 0;
  };

  // A take, with what is kept between its attempts.
  struct Taker {
    int64_t count = 0;
    WorkQuery query;

    size_t consumer = 0;
    IndexShape shape;
    std::shared_ptr<const Matcher> matcher;
    uint64_t schema_version = 0;  // For which the matcher was bound.
  };
  // What a take is about to be given.
  struct Picked {
    std::vector<Unit> units;
    std::vector<std::vector<Unit>> shares;  // If it is the first of its step: all, with its own.
    std::vector<RowId> rows;                // Those of `units`, in the order of the work.
    RowStore::Gather gather;
  };
  // What a lease holds.
  struct Held {
    std::string lease_id;
    size_t consumer = 0;
    std::vector<RowId> rows;
  };
  struct Terms {
    std::string id;  // Unique.
    std::shared_ptr<const LeaseEnd> end;
    absl::Time held_until;  // It ends then, even if it is renewed.
  };

  // In queue.cc.

  static absl::StatusOr<Queue> Create(QueueSettings settings, c10::Device device);

  const QueueSettings& settings() const { return settings_; }
  const RowStore& store() const { return store_; }
  int64_t size() const { return std::ssize(store_.rows()); }
  bool is_finished() const { return is_finished_; }

  // kInvalidValue, listing the consumers, for an unknown one. Empty stands for the only one.
  absl::StatusOr<size_t> ConsumerNamed(std::string_view name) const;

  // Takes time for each column and, with `explains`, for each distinct value that a `where` tests.
  QueueCounts Count(bool explains) const;

  // kWrongType if the keys are integers and those of the rows strings, or the other way round.
  absl::Status CheckKindOf(absl::Span<const Datum> keys) const;
  // kKeyNotFound unless each row has a column at or under each key.
  absl::Status CheckAllHave(absl::Span<const RowId> ids, absl::Span<const NestedKey> columns) const;

  // kKeyNotFound if a key is absent.
  absl::StatusOr<std::vector<RowId>> IdsOf(absl::Span<const Datum> keys) const;
  // These two read every row.
  absl::StatusOr<std::vector<RowId>> IdsWhere(const Condition& condition) const;
  std::vector<RowId> IdsFailedBy(size_t consumer) const;

  // These ignore what is absent, or has not failed, and return how many rows they changed.
  int64_t Delete(absl::Span<const RowId> ids);
  int64_t Retry(size_t consumer, absl::Span<const RowId> ids);

  void Finish() { is_finished_ = true; }

  // In queue_writes.cc.

  // The values of the key's column. kKeyNotFound if a row has none.
  absl::StatusOr<std::vector<Datum>> KeysIn(const Incoming& incoming) const;

  // Gives nothing if the write must wait for room.
  absl::StatusOr<std::optional<RowWrite>> PrepareWrite(Writing writing, const Incoming& incoming,
                                                       absl::Span<const Datum> keys,
                                                       Room room = Room::kWaitFor) const;
  // For the rows of a lease, in the order in which they were given.
  absl::StatusOr<RowWrite> PrepareWrite(absl::Span<const RowId> ids,
                                        const Incoming& incoming) const;
  void Write(const RowWrite& write, absl::Time now);

  // Applies what RowStore::PrepareCompaction gave.
  void Compact(absl::Span<const ColumnWrite> writes) { store_.Write(writes); }

  // In queue_takes.cc.

  // Checks a take, and sees that it has an index. Call it before each Pick. It changes no row, and
  // returns whether it asks for more than before, which may let an append go that waits for room.
  absl::StatusOr<bool> Enrol(Taker& taker);

  // Gives nothing if the take must wait, and kEndOfQueue if that would be for ever.
  absl::StatusOr<std::optional<Picked>> Pick(const Taker& taker, absl::Time now) const;

  // Why Pick gives nothing, such as `3 of 8 groups are complete; 17 rows lack "reward"`.
  std::string DescribeShortfall(const Taker& taker) const;

  // In queue_leases.cc.

  // The other ranks' shares are kept for them until `terms.end` as it is now.
  void Lease(const Taker& taker, Picked picked, Terms terms);

  // kLeaseLost if it has ended. Some of the rows may have been deleted.
  absl::StatusOr<std::vector<RowId>> RowsOfLease(std::string_view id, absl::Time now) const;
  void EndLease(std::string_view id, Ending ending);

  bool HasExpiredLease(absl::Time now) const;
  // Those of them that were given out, for EndLease.
  std::vector<std::string> ListExpired(absl::Time now) const;
  // Ends the others, which only kept rows for a rank and so count as no delivery. Returns whether
  // there were any.
  bool EndExpiredReservations(absl::Time now);

  // For a write-ahead log, which has a lease only once it ends. It must exist.
  Held HeldBy(std::string_view id) const;
  // Makes such a lease again, without an end. kMalformed unless its rows are pending or gone.
  absl::Status RestoreLease(Held held);

  // In queue_saved.cc.

  // Takes time for each row, but copies no cell.
  absl::StatusOr<SavedQueue> Save() const;

  // The cells of `chunks`, as a tensordict for a file. For `pieces`, see JoinOptions.
  static absl::StatusOr<TensorDict> Pack(absl::Span<const SavedQueue::LiveChunk* const> chunks,
                                         Pieces* pieces = nullptr);

  // Restoring: the state, then each packed file from the newest to the oldest, and then Resume.
  // Unpack returns the chunks that it has added. All fail with kMalformed.
  absl::Status RestoreState(const TensorDict& state);
  absl::StatusOr<std::vector<std::shared_ptr<const LogChunk>>> Unpack(const TensorDict& file);
  absl::Status Resume(absl::Time now);

 private:
  struct Share {
    std::vector<Unit> units;
    std::string lease_id;  // Of the last lease or reservation that it had.
    bool is_done = false;
  };
  // One step of the takes with a `part`.
  struct Batch {
    int64_t count = 0;
    IndexShape shape;
    std::vector<Share> shares;
  };
  struct Leased {
    Terms terms;
    size_t consumer = 0;
    std::vector<RowId> rows;
    std::optional<WorkQuery::Part> part;
    bool is_reservation = false;  // Nobody has been given the rows yet.
  };
  struct Consumer {
    std::array<int64_t, 4> rows_in_stage{};
    std::list<ReadyIndex> indexes;  // The latest take's first.
    // Of the latest take.
    std::shared_ptr<const Matcher> matcher;
    int64_t count = 0;
    absl::btree_map<int64_t, Batch> batches;  // By step, until all shares are done.
  };
  // Whether rows that a take was not given could yet be.
  struct Outlook {
    bool may_arrive = false;  // By getting a column, or by a group's timeout.
    bool may_return = false;  // From a lease.
  };

  Queue(QueueSettings settings, c10::Device device);

  // In queue.cc. Every change to a row lies between Unlist and List, and is followed by Refile.
  void Unlist(RowId id, const QueueRow& row);
  void List(RowId id, const QueueRow& row);
  void SetStage(size_t consumer, RowId id, QueueRow& row, Progress::Stage stage);
  void Refile();

  // In queue_writes.cc.
  bool IsStuckOnGroups(int64_t added) const;
  bool CompletesGroups(const Incoming& incoming, absl::Span<const RowId> owners) const;
  absl::StatusOr<RowWrite> PrepareColumns(RowWrite write, const Incoming& incoming,
                                          absl::Span<const RowId> owners,
                                          const IncomingColumn* key_column) const;

  // In queue_takes.cc.
  const ReadyIndex& IndexOf(const Taker& taker) const;
  enum class AtTheEnd : uint8_t { kWaitForLeases, kIgnoreLeases };
  absl::StatusOr<std::optional<std::vector<Unit>>> PickUnits(
      const Taker& taker, int64_t count, absl::Time now,
      AtTheEnd at_the_end = AtTheEnd::kWaitForLeases) const;
  Outlook LookAhead(const Taker& taker, absl::Span<const Unit> picked) const;
  absl::StatusOr<std::optional<Picked>> PickShare(const Taker& taker, const WorkQuery::Part& part,
                                                  absl::Time now) const;
  absl::StatusOr<const Batch*> BatchOf(const Taker& taker, const WorkQuery::Part& part) const;
  std::vector<Unit> UnitsLeftOf(const Taker& taker, const Share& share) const;

  // In queue_leases.cc.
  void AddLease(const Leased& lease);
  void End(const Leased& lease, Ending ending);

  QueueSettings settings_;
  RowStore store_;
  std::vector<Consumer> consumers_;
  absl::flat_hash_map<std::string, Leased> leases_;
  bool is_finished_ = false;
};

}  // namespace tdserve
