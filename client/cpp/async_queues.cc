// The Async forms of the methods of queues, their work, and replay buffers.

#include "client/cpp/async.h"
#include "tdserve/remote_queue.h"
#include "tdserve/remote_replay.h"

namespace tdserve {

Future<void> RemoteWork::AckAsync(const CallOptions& call) const {
  return StartAsync(
      [](const RemoteWork& work, const auto&... arguments) { return work.Ack(arguments...); },
      *this, call);
}

Future<void> RemoteWork::AckAsync(const TensorDict& values, const CallOptions& call) const {
  return StartAsync(
      [](const RemoteWork& work, const auto&... arguments) { return work.Ack(arguments...); },
      *this, values, call);
}

Future<void> RemoteWork::ReleaseAsync(const CallOptions& call) const {
  return StartAsync(&RemoteWork::Release, *this, call);
}

Future<void> RemoteWork::RejectAsync(const CallOptions& call) const {
  return StartAsync(&RemoteWork::Reject, *this, call);
}

Future<int64_t> RemoteQueue::AppendAsync(const TensorDict& rows,
                                         const QueueAppendOptions& options) const {
  return StartAsync(&RemoteQueue::Append, *this, rows, options);
}

Future<int64_t> RemoteQueue::AppendFromAsync(const RemoteTensorDict& source,
                                             const QueueAppendOptions& options) const {
  return StartAsync(&RemoteQueue::AppendFrom, *this, source, options);
}

Future<UpdatedRows> RemoteQueue::UpdateAsync(const RowKeys& keys, const TensorDict& values,
                                             const QueueUpdateOptions& options) const {
  return StartAsync(&RemoteQueue::Update, *this, keys, values, options);
}

Future<RemoteTensorDict> RemoteQueue::RowsAsync(const RowKeys& keys,
                                                const QueueReadOptions& options) const {
  return StartAsync(&RemoteQueue::Rows, *this, keys, options);
}

Future<RemoteTensorDict> RemoteQueue::WhereAsync(const Condition& condition,
                                                 const QueueReadOptions& options) const {
  return StartAsync(&RemoteQueue::Where, *this, condition, options);
}

Future<RemoteTensorDict> RemoteQueue::FailedAsync(std::string_view consumer,
                                                  const QueueReadOptions& options) const {
  return StartAsync(&RemoteQueue::Failed, *this, consumer, options);
}

Future<int64_t> RemoteQueue::RetryAsync(const std::optional<RowKeys>& keys,
                                        std::string_view consumer, const CallOptions& call) const {
  return StartAsync(&RemoteQueue::Retry, *this, keys, consumer, call);
}

Future<int64_t> RemoteQueue::DeleteAsync(const RowKeys& keys, const CallOptions& call) const {
  return StartAsync(&RemoteQueue::Delete, *this, keys, call);
}

Future<int64_t> RemoteQueue::DeleteWhereAsync(const Condition& condition,
                                              const CallOptions& call) const {
  return StartAsync(&RemoteQueue::DeleteWhere, *this, condition, call);
}

Future<QueueCounts> RemoteQueue::CountsAsync(const CallOptions& call) const {
  return StartAsync(&RemoteQueue::Counts, *this, call);
}

Future<void> RemoteQueue::FinishAsync(const CallOptions& call) const {
  return StartAsync(&RemoteQueue::Finish, *this, call);
}

Future<Appended> RemoteReplay::AppendAsync(const TensorDict& rows,
                                           const ReplayAppendOptions& options) const {
  return StartAsync(&RemoteReplay::Append, *this, rows, options);
}

Future<ReplaySample> RemoteReplay::SampleAsync(int64_t count,
                                               const ReplaySampleOptions& options) const {
  return StartAsync(&RemoteReplay::Sample, *this, count, options);
}

Future<UpdatedRows> RemoteReplay::UpdatePrioritiesAsync(absl::Span<const int64_t> ids,
                                                        absl::Span<const double> priorities,
                                                        const CallOptions& call) const {
  return StartAsync(&RemoteReplay::UpdatePriorities, *this, ids, priorities, call);
}

Future<ReplayCounts> RemoteReplay::CountsAsync(const CallOptions& call) const {
  return StartAsync(&RemoteReplay::Counts, *this, call);
}

Future<void> RemoteReplay::ClearAsync(const CallOptions& call) const {
  return StartAsync(&RemoteReplay::Clear, *this, call);
}

}  // namespace tdserve
