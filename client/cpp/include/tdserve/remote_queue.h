#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tdserve/queue_types.h"
#include "tdserve/remote_tensor_dict.h"

namespace tdserve {

class Connection;

// For Client::OpenQueue. The fields are those of QueueSettings. One that is unset gets its default
// in a new queue, and is not checked in an existing one.
struct QueueOptions {
  std::optional<NestedKey> key;
  std::optional<std::vector<std::string>> consumers;
  std::optional<int64_t> max_rows;
  std::optional<int64_t> max_deliveries;
  CallOptions call;
  std::optional<bool> durable;  // As in SaveOptions.
};

// For RemoteQueue::Append.
struct QueueAppendOptions {
  // The server ends a wait for room with DEADLINE_EXCEEDED after this long, and then adds nothing.
  absl::Duration timeout = absl::InfiniteDuration();
  CallOptions call;
};

// For RemoteQueue::Update.
struct QueueUpdateOptions {
  // Whether a key that is absent makes a new row. Otherwise it is skipped.
  bool create = false;
  // As in QueueAppendOptions. Only new rows wait.
  absl::Duration timeout = absl::InfiniteDuration();
  CallOptions call;
};

// For the calls of RemoteQueue that copy rows without taking them.
struct QueueReadOptions {
  // The columns to copy beside the key. The call fails with kKeyNotFound if a row lacks one. If
  // unset, the result has the columns that all its rows have.
  std::optional<std::vector<NestedKey>> select;
  // If set, only the first rows, up to this many.
  std::optional<int64_t> limit;
  CallOptions call;
};

// For RemoteQueue::Take.
struct LeaseOptions {
  // The rows are offered again this long after this process was last heard from. From 100 ms to a
  // day.
  absl::Duration lease = absl::Seconds(30);
  // The lease ends after this long even if the process lives. By default an hour, or `lease` if
  // that is more.
  std::optional<absl::Duration> max_hold;
  // The server ends the wait with DEADLINE_EXCEEDED after this long, and says what was missing.
  absl::Duration timeout = absl::InfiniteDuration();
  CallOptions call;
};

// Leased rows, from RemoteQueue::Take. It is a result, so it is read as any RemoteTensorDict is.
// Writing to it does not change the queue.
//
// The client renews the lease while a copy or a view of it exists. If the last one is destroyed
// before Ack or Reject, the rows are offered again.
//
// Once the lease has run out or been ended, the methods below fail with kLeaseLost and change
// nothing. So does a read, if the lease was not renewed in time.
class RemoteWork : public RemoteTensorDict {
 public:
  // Says that this consumer is done with the rows.
  absl::Status Ack(const CallOptions& call = {}) const;

  // Also writes `values` to them, in the same commit. It has a row for each of the work's, in the
  // same order. Fails as RemoteQueue::Update does, and then the lease goes on.
  absl::Status Ack(const TensorDict& values, const CallOptions& call = {}) const;

  // Offers the rows again, but for those that have been given out `max_deliveries` times.
  absl::Status Release(const CallOptions& call = {}) const;

  // Sets the rows aside, for RemoteQueue::Failed and RemoteQueue::Retry.
  absl::Status Reject(const CallOptions& call = {}) const;

  // The same calls without blocking; see Future.
  Future<void> AckAsync(const CallOptions& call = {}) const;
  Future<void> AckAsync(const TensorDict& values, const CallOptions& call = {}) const;
  Future<void> ReleaseAsync(const CallOptions& call = {}) const;
  Future<void> RejectAsync(const CallOptions& call = {}) const;

 private:
  friend class RemoteQueue;
  RemoteWork(RemoteTensorDict rows, std::string queue)
      : RemoteTensorDict(std::move(rows)), queue_(std::move(queue)) {}

  std::string queue_;
};

// A handle to a queue: rows with keys, whose columns arrive at different times, and which each
// consumer is given until it acknowledges them. docs/queues.md has the rules.
//
//   auto queue = client.OpenQueue("rollouts", {.key = "uid", .consumers = {{"reward", "train"}}});
//   if (!queue.ok()) return queue.status();
//   auto work = queue->Take(64, {.consumer = "reward", .select = {{"tokens"}}});
//   if (!work.ok()) return work.status();
//   return work->Ack(Score(*work));
//
// It is immutable and cheap to copy, and many threads may use it at once. Every call may fail in
// the ways that the comment on Client lists, and with kNameNotFound if the queue has been deleted.
// A `consumer` may be empty if the queue has only one; an unknown one fails with kInvalidValue.
class RemoteQueue {
 public:
  // The name on the server.
  const std::string& name() const { return name_; }

  // Adds rows, which need the key and may have any other columns, and returns how many the queue
  // has now. At `max_rows` it waits for room. Members of a lazy stack may have different columns.
  //
  // Fails with kKeyConflict if a key is present or given twice, with kIncompatible if a column has
  // another dtype or shape than the stored one, and with kLocked after Finish.
  absl::StatusOr<int64_t> Append(const TensorDict& rows,
                                 const QueueAppendOptions& options = {}) const;

  // As Append, with the content of `source`, which is copied as by Client::AppendFrom.
  absl::StatusOr<int64_t> AppendFrom(const RemoteTensorDict& source,
                                     const QueueAppendOptions& options = {}) const;

  // Adds or overwrites columns of the rows with these keys. Each entry of `values` has a row for
  // each key. Fails as Append does.
  absl::StatusOr<UpdatedRows> Update(const RowKeys& keys, const TensorDict& values,
                                     const QueueUpdateOptions& options = {}) const;

  // Waits until `count` rows or groups are ready, and leases the oldest. After Finish the last
  // batch may be short, and then it fails with kEndOfQueue. Fails with kWrongType if `where` or
  // `group_by` names a column that does not have one number or string in each row.
  absl::StatusOr<RemoteWork> Take(int64_t count, const WorkQuery& query = {},
                                  const LeaseOptions& options = {}) const;

  // Copies the rows with these keys into a result, in this order. Fails with kKeyNotFound if one is
  // absent.
  absl::StatusOr<RemoteTensorDict> Rows(const RowKeys& keys,
                                        const QueueReadOptions& options = {}) const;

  // Copies the rows that meet `condition`, oldest first. The server tests every row.
  absl::StatusOr<RemoteTensorDict> Where(const Condition& condition,
                                         const QueueReadOptions& options = {}) const;

  // Copies the rows that have been set aside for a consumer, oldest first.
  absl::StatusOr<RemoteTensorDict> Failed(std::string_view consumer = {},
                                          const QueueReadOptions& options = {}) const;

  // Offers a consumer those of these rows again that have failed for it, or all that have. Returns
  // how many.
  absl::StatusOr<int64_t> Retry(const std::optional<RowKeys>& keys, std::string_view consumer = {},
                                const CallOptions& call = {}) const;

  // These remove rows, even leased ones, and return how many. Absent keys are ignored.
  absl::StatusOr<int64_t> Delete(const RowKeys& keys, const CallOptions& call = {}) const;
  absl::StatusOr<int64_t> DeleteWhere(const Condition& condition,
                                      const CallOptions& call = {}) const;

  // Reports the settings, the columns, and where each consumer stands.
  absl::StatusOr<QueueCounts> Counts(const CallOptions& call = {}) const;

  // Refuses all further rows. Columns can still be added, and takers drain what is left.
  absl::Status Finish(const CallOptions& call = {}) const;

  // The same calls without blocking; see Future.
  Future<int64_t> AppendAsync(const TensorDict& rows, const QueueAppendOptions& options = {}) const;
  Future<int64_t> AppendFromAsync(const RemoteTensorDict& source,
                                  const QueueAppendOptions& options = {}) const;
  Future<UpdatedRows> UpdateAsync(const RowKeys& keys, const TensorDict& values,
                                  const QueueUpdateOptions& options = {}) const;
  Future<RemoteWork> TakeAsync(int64_t count, const WorkQuery& query = {},
                               const LeaseOptions& options = {}) const;
  Future<RemoteTensorDict> RowsAsync(const RowKeys& keys,
                                     const QueueReadOptions& options = {}) const;
  Future<RemoteTensorDict> WhereAsync(const Condition& condition,
                                      const QueueReadOptions& options = {}) const;
  Future<RemoteTensorDict> FailedAsync(std::string_view consumer = {},
                                       const QueueReadOptions& options = {}) const;
  Future<int64_t> RetryAsync(const std::optional<RowKeys>& keys, std::string_view consumer = {},
                             const CallOptions& call = {}) const;
  Future<int64_t> DeleteAsync(const RowKeys& keys, const CallOptions& call = {}) const;
  Future<int64_t> DeleteWhereAsync(const Condition& condition, const CallOptions& call = {}) const;
  Future<QueueCounts> CountsAsync(const CallOptions& call = {}) const;
  Future<void> FinishAsync(const CallOptions& call = {}) const;

 private:
  friend class Client;
  RemoteQueue(std::shared_ptr<Connection> connection, std::string_view name)
      : connection_(std::move(connection)), name_(name) {}

  std::shared_ptr<Connection> connection_;
  std::string name_;
};

}  // namespace tdserve
