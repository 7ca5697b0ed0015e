#include "tdserve/remote_queue.h"

#include "client/cpp/async.h"
#include "client/cpp/handle.h"
#include "proto/codec/convert_queue.h"
#include "tdserve/client.h"

namespace tdserve {
namespace {

template <typename Response>
absl::StatusOr<int64_t> CountIn(const absl::StatusOr<Response>& response) {
  TD_RETURN_IF_ERROR(response.status());
  if constexpr (requires { response->row_count(); }) {
    return response->row_count();
  } else {
    return response->count();
  }
}

absl::StatusOr<RemoteTensorDict> Read(const std::shared_ptr<Connection>& connection,
                                      v1::ReadQueueRequest request,
                                      const QueueReadOptions& options) {
  if (options.select) *request.mutable_select()->mutable_keys() = ToProto(*options.select);
  if (options.limit) request.set_limit(*options.limit);
  TD_ASSIGN_OR_RETURN(
      const v1::ReadQueueResponse response,
      CallUnary(*connection, &QueueStub::PrepareAsyncReadQueue, request, options.call));
  return Handle{connection}.ToResult(response.result());
}

absl::Status End(const RemoteWork& work, const std::string& queue,
                 v1::EndWorkRequest::Ending ending, const CallOptions& call) {
  auto request = On<v1::EndWorkRequest>(queue);
  request.set_lease(work.name());
  request.set_ending(ending);
  return CallUnary(*Handle::Of(work).connection, &QueueStub::PrepareAsyncEndWork, request, call)
      .status();
}

}  // namespace

absl::StatusOr<RemoteQueue> Client::OpenQueue(std::string_view name,
                                              const QueueOptions& options) const {
  RemoteQueue queue(ConnectionOf(name), name);
  auto request = On<v1::OpenQueueRequest>(queue.name());
  v1::QueueSettings& settings = *request.mutable_settings();
  if (options.key) *settings.mutable_key() = ToProto(*options.key);
  if (options.consumers)
    settings.mutable_consumers()->mutable_names()->Assign(options.consumers->begin(),
                                                          options.consumers->end());
  if (options.max_rows) settings.set_max_rows(*options.max_rows);
  if (options.max_deliveries) settings.set_max_deliveries(*options.max_deliveries);
  if (options.durable) request.set_durable(*options.durable);
  // With nothing to create or to check, a read-only token is enough.
  TD_RETURN_IF_ERROR(
      settings.ByteSizeLong() == 0 && !options.durable
          ? queue.Counts(options.call).status()
          : CallUnary(*queue.connection_, &QueueStub::PrepareAsyncOpenQueue, request, options.call)
                .status());
  return queue;
}

absl::Status RemoteWork::Ack(const CallOptions& call) const {
  return End(*this, queue_, v1::EndWorkRequest::ENDING_ACKNOWLEDGE, call);
}

absl::Status RemoteWork::Ack(const TensorDict& values, const CallOptions& call) const {
  auto request = On<v1::AckWorkRequest>(queue_);
  request.set_lease(name());
  return Upload(*Handle::Of(*this).connection, &QueueStub::PrepareAsyncAckWork, request, values,
                call)
      .status();
}

absl::Status RemoteWork::Release(const CallOptions& call) const {
  return End(*this, queue_, v1::EndWorkRequest::ENDING_RELEASE, call);
}

absl::Status RemoteWork::Reject(const CallOptions& call) const {
  return End(*this, queue_, v1::EndWorkRequest::ENDING_REJECT, call);
}

absl::StatusOr<int64_t> RemoteQueue::Append(const TensorDict& rows,
                                            const QueueAppendOptions& options) const {
  return CountIn(Upload(*connection_, &QueueStub::PrepareAsyncAppendToQueue,
                        WaitingOn<v1::AppendToQueueRequest>(name_, options.timeout), rows,
                        options.call));
}

absl::StatusOr<int64_t> RemoteQueue::AppendFrom(const RemoteTensorDict& source,
                                                const QueueAppendOptions& options) const {
  return CountIn(UploadFrom(*connection_, &QueueStub::PrepareAsyncAppendToQueue,
                            WaitingOn<v1::AppendToQueueRequest>(name_, options.timeout), source,
                            options.call));
}

absl::StatusOr<UpdatedRows> RemoteQueue::Update(const RowKeys& keys, const TensorDict& values,
                                                const QueueUpdateOptions& options) const {
  auto request = WaitingOn<v1::UpdateQueueRequest>(name_, options.timeout);
  *request.mutable_keys() = ToProto(keys);
  request.set_create(options.create);
  TD_ASSIGN_OR_RETURN(
      const v1::UpdateQueueResponse response,
      Upload(*connection_, &QueueStub::PrepareAsyncUpdateQueue, request, values, options.call));
  return UpdatedRows{response.version(), response.skipped_count()};
}

absl::StatusOr<RemoteWork> RemoteQueue::Take(int64_t count, const WorkQuery& query,
                                             const LeaseOptions& options) const {
  v1::TakeWorkRequest request = ToProto(query);
  request.set_name(name_);
  request.set_count(count);
  request.set_lease_ms(CeilToMs(options.lease));
  if (options.max_hold) request.set_max_hold_ms(CeilToMs(*options.max_hold));
  TD_ASSIGN_OR_RETURN(const v1::TakeWorkResponse response,
                      CallWaiting(*connection_, &QueueStub::PrepareAsyncTakeWork,
                                  std::move(request), options.timeout, options.call));
  return RemoteWork(Handle{connection_}.ToResult(response.result()), name_);
}

Future<RemoteWork> RemoteQueue::TakeAsync(int64_t count, const WorkQuery& query,
                                          const LeaseOptions& options) const {
  // Unlike other writes, a lease that a stop came too late for can be undone.
  const auto take = [](const RemoteQueue& queue, int64_t rows, const WorkQuery& wanted,
                       const LeaseOptions& terms) -> absl::StatusOr<RemoteWork> {
    TD_ASSIGN_OR_RETURN(RemoteWork work, queue.Take(rows, wanted, terms));
    const bool is_undone = terms.call.stop_token.stop_requested() &&
                           End(work, queue.name(), v1::EndWorkRequest::ENDING_UNDELIVERED,
                               {.deadline = absl::Now() + kTimeToAbandon})
                               .ok();
    if (is_undone) return absl::CancelledError("the call was cancelled");
    return work;
  };
  return StartAsync(take, *this, count, query, options);
}

absl::StatusOr<RemoteTensorDict> RemoteQueue::Rows(const RowKeys& keys,
                                                   const QueueReadOptions& options) const {
  auto request = On<v1::ReadQueueRequest>(name_);
  *request.mutable_keys() = ToProto(keys);
  return Read(connection_, std::move(request), options);
}

absl::StatusOr<RemoteTensorDict> RemoteQueue::Where(const Condition& condition,
                                                    const QueueReadOptions& options) const {
  auto request = On<v1::ReadQueueRequest>(name_);
  *request.mutable_where() = ToProto(condition);
  return Read(connection_, std::move(request), options);
}

absl::StatusOr<RemoteTensorDict> RemoteQueue::Failed(std::string_view consumer,
                                                     const QueueReadOptions& options) const {
  auto request = On<v1::ReadQueueRequest>(name_);
  request.set_failed_by(consumer);
  return Read(connection_, std::move(request), options);
}

absl::StatusOr<int64_t> RemoteQueue::Retry(const std::optional<RowKeys>& keys,
                                           std::string_view consumer,
                                           const CallOptions& call) const {
  auto request = On<v1::RetryFailedRequest>(name_);
  request.set_consumer(consumer);
  if (keys) *request.mutable_keys() = ToProto(*keys);
  return CountIn(CallUnary(*connection_, &QueueStub::PrepareAsyncRetryFailed, request, call));
}

absl::StatusOr<int64_t> RemoteQueue::Delete(const RowKeys& keys, const CallOptions& call) const {
  auto request = On<v1::DeleteFromQueueRequest>(name_);
  *request.mutable_keys() = ToProto(keys);
  return CountIn(CallUnary(*connection_, &QueueStub::PrepareAsyncDeleteFromQueue, request, call));
}

absl::StatusOr<int64_t> RemoteQueue::DeleteWhere(const Condition& condition,
                                                 const CallOptions& call) const {
  auto request = On<v1::DeleteFromQueueRequest>(name_);
  *request.mutable_where() = ToProto(condition);
  return CountIn(CallUnary(*connection_, &QueueStub::PrepareAsyncDeleteFromQueue, request, call));
}

absl::StatusOr<QueueCounts> RemoteQueue::Counts(const CallOptions& call) const {
  TD_ASSIGN_OR_RETURN(const v1::CountQueueResponse response,
                      CallUnary(*connection_, &QueueStub::PrepareAsyncCountQueue,
                                On<v1::CountQueueRequest>(name_), call));
  return FromProto(response, DeviceNamed(response.device()));
}

absl::Status RemoteQueue::Finish(const CallOptions& call) const {
  return CallUnary(*connection_, &QueueStub::PrepareAsyncFinishQueue,
                   On<v1::FinishQueueRequest>(name_), call)
      .status();
}

}  // namespace tdserve
