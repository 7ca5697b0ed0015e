// The calls that open, fill, read and empty a queue. Takes are in work_handlers.cc.

#include <absl/strings/str_join.h>

#include "core/base/limits.h"
#include "core/base/text.h"
#include "proto/codec/convert_queue.h"
#include "server/handlers/queue_access.h"

namespace tdserve::handlers {
namespace {

absl::Status CheckSameSettings(const QueueSettings& own, const QueueSettings& given) {
  const auto differs = [](std::string_view setting, const auto& has, const auto& asked) {
    return Error(Reason::kInvalidValue, "it exists with ", setting, " ", has, ", and not ", asked);
  };
  const auto sorted = [](std::vector<std::string> names) {
    std::ranges::sort(names);
    return names;
  };
  const auto listed = [](const std::vector<std::string>& names) {
    return NonTensorValue(NonTensorValue::List(names.begin(), names.end())).ToString();
  };
  const auto bound = [](std::optional<int64_t> rows) {
    return rows ? absl::StrCat(*rows) : "None";
  };
  if (own.key != given.key) return differs("the key", own.key, given.key);
  if (sorted(own.consumers) != sorted(given.consumers))
    return differs("the consumers", listed(own.consumers), listed(given.consumers));
  if (own.max_rows != given.max_rows)
    return differs("max_rows", bound(own.max_rows), bound(given.max_rows));
  if (own.max_deliveries != given.max_deliveries)
    return differs("max_deliveries", own.max_deliveries, given.max_deliveries);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Datum>> KeysOf(const v1::RowKeys& message) {
  TD_ASSIGN_OR_RETURN(const RowKeys keys, FromProto(message));
  return DatumsOf(keys);
}

// Those that are present.
absl::StatusOr<std::vector<RowId>> IdsAmong(const Queue& queue, const v1::RowKeys& message) {
  TD_ASSIGN_OR_RETURN(const std::vector<Datum> keys, KeysOf(message));
  TD_RETURN_IF_ERROR(queue.CheckKindOf(keys));
  std::vector<RowId> ids;
  for (const Datum& key : keys) {
    if (const RowId id = queue.store().IdOf(key); id != kNoRow) ids.push_back(id);
  }
  return ids;
}

absl::StatusOr<std::vector<RowId>> IdsWhere(const Queue& queue, const v1::Condition& message) {
  TD_ASSIGN_OR_RETURN(const Condition condition, FromProto(message));
  return queue.IdsWhere(condition);
}

absl::StatusOr<std::vector<RowId>> IdsToRead(const Queue& queue,
                                             const v1::ReadQueueRequest& request) {
  if (request.has_where()) return IdsWhere(queue, request.where());
  if (request.has_keys()) {
    TD_ASSIGN_OR_RETURN(const std::vector<Datum> keys, KeysOf(request.keys()));
    return queue.IdsOf(keys);
  }
  if (!request.has_failed_by()) return queue.IdsWhere({});
  TD_ASSIGN_OR_RETURN(const size_t consumer, queue.ConsumerNamed(request.failed_by()));
  return queue.IdsFailedBy(consumer);
}

// A write of rows, which may have to wait for room. `reply(write, version)` makes its response.
// `convert` has made `incoming`, for the columns as they were then.
template <typename Response, typename Reply>
Blocking<Response> Writing(OpenedQueue queue, Queue::Writing writing, Incoming incoming,
                           std::function<absl::StatusOr<Incoming>()> convert,
                           std::vector<Datum> keys, absl::Duration timeout, const Reply& reply) {
  using Commit = Blocking<Response>::Commit;
  const auto describe = [queue, count = keys.size()] {
    const QueueCounts counts = queue->Count(/*explains=*/false);
    std::vector<std::string> facts = {absl::StrCat("there is no room for ", count, " rows beside ",
                                                   counts.rows, ", with max_rows ",
                                                   counts.settings.max_rows.value_or(0))};
    for (const ConsumerCounts& own : counts.consumers) {
      facts.push_back(absl::StrCat(Quote(own.name), " has ", own.pending, " pending, ", own.leased,
                                   " leased and ", own.failed, " failed"));
    }
    return absl::StrJoin(facts, "; ");
  };
  auto prepare = [queue = std::move(queue), writing, incoming = std::move(incoming),
                  convert = std::move(convert), keys = std::move(keys), reply,
                  waiting = LiveQueue::Waiting()]() mutable -> absl::StatusOr<Commit> {
    TD_RETURN_IF_ERROR(queue.CheckStillThere());
    const auto room = queue.store().is_redoing() ? Queue::Room::kWasGiven : Queue::Room::kWaitFor;
    const auto try_write = [&](const Queue& own) {
      return own.PrepareWrite(writing, incoming, keys, room);
    };
    TD_ASSIGN_OR_RETURN(std::optional<Queue::RowWrite> write, queue->Read(try_write));
    if (write && waiting) {  // What it stores must not depend on when it began to wait.
      TD_ASSIGN_OR_RETURN(incoming, convert());
      TD_ASSIGN_OR_RETURN(write, queue->Read(try_write));
    }
    if (!write) {
      if (!waiting) waiting = queue->NoteWaitingAppend();
      return Commit();
    }
    return [queue, write = *std::move(write), reply]() -> absl::StatusOr<Response> {
      TD_ASSIGN_OR_RETURN(const uint64_t version,
                          queue.Commit([&](Queue& own) { own.Write(write, queue.Now()); }));
      return reply(write, version);
    };
  };
  return {std::move(prepare), describe, timeout};
}

}  // namespace

absl::StatusOr<v1::OpenQueueResponse> OpenQueue(const Context& context,
                                                const v1::OpenQueueRequest& request) {
  TD_RETURN_IF_ERROR(CheckStoredName(request.name()));
  TD_RETURN_IF_ERROR(
      CheckLimit(&Limits::max_consumers, request.settings().consumers().names_size(), "consumers"));
  const absl::StatusOr<Version> version = context.store.ReadQueue(request.name());
  if (version.ok()) {
    const QueueSettings& own = version->queue->settings();
    TD_RETURN_IF_ERROR(CheckSameSettings(own, FromProto(request.settings(), own)));
    TD_RETURN_IF_ERROR(CheckDurable(DurableOf(request), *version));
    return v1::OpenQueueResponse();
  }
  if (ReasonOf(version.status()) != Reason::kNameNotFound) return version.status();
  if (!request.settings().has_key())
    return Error(Reason::kNameNotFound, "no such queue; give a key to create it");
  TD_ASSIGN_OR_RETURN(Queue queue,
                      Queue::Create(FromProto(request.settings(), {}), context.device));
  TD_RETURN_IF_ERROR(context.store.AddQueue(request.name(),
                                            std::make_shared<LiveQueue>(std::move(queue)),
                                            DurableOf(request).value_or(true)));
  return v1::OpenQueueResponse();
}

absl::StatusOr<v1::CountQueueResponse> CountQueue(const Context& context,
                                                  const v1::CountQueueRequest& request) {
  TD_ASSIGN_OR_RETURN(const Version version, context.store.ReadQueue(request.name()));
  v1::CountQueueResponse response = ToProto(version.queue->Count(/*explains=*/true));
  response.set_device(context.device.str());
  return response;
}

absl::StatusOr<Upload<Blocking<v1::AppendToQueueResponse>>> AppendToQueue(
    const Context& context, const v1::AppendToQueueRequest& request) {
  using Work = Blocking<v1::AppendToQueueResponse>;
  TD_ASSIGN_OR_RETURN(const OpenedQueue queue, OpenedQueue::Open(context, request.name()));
  TD_ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutOf(request));
  TD_ASSIGN_OR_RETURN(Value source, SourceOf(context, request, context.device));
  const auto reply = [queue](const Queue::RowWrite&, uint64_t) {
    v1::AppendToQueueResponse response;
    response.set_row_count(queue->Read([](const Queue& own) { return own.size(); }));
    return response;
  };
  auto begin = [queue, timeout, reply,
                inferred = InferredKeysOf(request)](const Value& value) -> absl::StatusOr<Work> {
    const auto convert = [=] { return IncomingOf(queue, value, std::nullopt, inferred); };
    TD_ASSIGN_OR_RETURN(Incoming incoming, convert());
    TD_ASSIGN_OR_RETURN(std::vector<Datum> keys,
                        queue->Read([&](const Queue& own) { return own.KeysIn(incoming); }));
    return Writing<v1::AppendToQueueResponse>(queue, Queue::Writing::kAppend, std::move(incoming),
                                              convert, std::move(keys), timeout, reply);
  };
  return Upload<Work>{context.device, std::move(begin), std::move(source)};
}

absl::StatusOr<Upload<Blocking<v1::UpdateQueueResponse>>> UpdateQueue(
    const Context& context, const v1::UpdateQueueRequest& request) {
  using Work = Blocking<v1::UpdateQueueResponse>;
  TD_ASSIGN_OR_RETURN(const OpenedQueue queue, OpenedQueue::Open(context, request.name()));
  TD_ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutOf(request));
  TD_ASSIGN_OR_RETURN(std::vector<Datum> keys, KeysOf(request.keys()));
  TD_ASSIGN_OR_RETURN(Value source, SourceOf(context, request, context.device));
  const auto writing = request.create() ? Queue::Writing::kUpdateOrCreate : Queue::Writing::kUpdate;
  const auto reply = [](const Queue::RowWrite& write, uint64_t version) {
    v1::UpdateQueueResponse response;
    response.set_version(version);
    response.set_skipped_count(write.skipped_count);
    return response;
  };
  auto begin = [queue, timeout, writing, reply, keys = std::move(keys),
                inferred =
                    InferredKeysOf(request)](const Value& value) mutable -> absl::StatusOr<Work> {
    const auto convert = [=, count = std::ssize(keys)] {
      return IncomingOf(queue, value, count, inferred);
    };
    TD_ASSIGN_OR_RETURN(Incoming incoming, convert());
    return Writing<v1::UpdateQueueResponse>(queue, writing, std::move(incoming), convert,
                                            std::move(keys), timeout, reply);
  };
  return Upload<Work>{context.device, std::move(begin), std::move(source)};
}

absl::StatusOr<v1::ReadQueueResponse> ReadQueue(const Context& context,
                                                const v1::ReadQueueRequest& request) {
  if (request.limit() < 0) return Error(Reason::kInvalidValue, "the limit is negative");
  TD_RETURN_IF_ERROR(context.store.CheckRoomForResults(1));
  TD_RETURN_IF_ERROR(
      CheckLimit(&Limits::max_queue_columns, request.select().keys_size(), "columns"));
  TD_ASSIGN_OR_RETURN(const Version version, context.store.ReadQueue(request.name()));
  std::optional<std::vector<NestedKey>> select;
  if (request.has_select()) select = FromProto(request.select().keys());
  const auto plan = [&](const Queue& queue) -> absl::StatusOr<RowStore::Gather> {
    TD_ASSIGN_OR_RETURN(std::vector<RowId> ids, IdsToRead(queue, request));
    if (request.has_limit()) ids.resize(std::min(std::ssize(ids), request.limit()));
    if (select) TD_RETURN_IF_ERROR(queue.CheckAllHave(ids, *select));
    return queue.store().PlanGather(ids, select);
  };
  TD_ASSIGN_OR_RETURN(const RowStore::Gather gather, version.queue->Read(plan));
  TD_ASSIGN_OR_RETURN(TensorDict rows, gather.Run());
  v1::ReadQueueResponse response;
  TD_ASSIGN_OR_RETURN(*response.mutable_result(),
                      AddResult(context, Table(std::move(rows)), version.number));
  return response;
}

absl::StatusOr<v1::DeleteFromQueueResponse> DeleteFromQueue(
    const Context& context, const v1::DeleteFromQueueRequest& request) {
  if (!request.has_keys() && !request.has_where()) return Malformed("it says no rows to delete");
  TD_ASSIGN_OR_RETURN(const OpenedQueue queue, OpenedQueue::Open(context, request.name()));
  TD_ASSIGN_OR_RETURN(const std::vector<RowId> ids, queue->Read([&](const Queue& own) {
    return request.has_keys() ? IdsAmong(own, request.keys()) : IdsWhere(own, request.where());
  }));
  v1::DeleteFromQueueResponse response;
  TD_RETURN_IF_ERROR(
      queue.Commit([&](Queue& own) { response.set_count(own.Delete(ids)); }).status());
  return response;
}

absl::StatusOr<v1::RetryFailedResponse> RetryFailed(const Context& context,
                                                    const v1::RetryFailedRequest& request) {
  TD_ASSIGN_OR_RETURN(const OpenedQueue queue, OpenedQueue::Open(context, request.name()));
  TD_ASSIGN_OR_RETURN(const size_t consumer, queue->Read([&](const Queue& own) {
    return own.ConsumerNamed(request.consumer());
  }));
  TD_ASSIGN_OR_RETURN(const std::vector<RowId> ids, queue->Read([&](const Queue& own) {
    return request.has_keys() ? IdsAmong(own, request.keys()) : own.IdsFailedBy(consumer);
  }));
  v1::RetryFailedResponse response;
  TD_RETURN_IF_ERROR(
      queue.Commit([&](Queue& own) { response.set_count(own.Retry(consumer, ids)); }).status());
  return response;
}

absl::StatusOr<v1::FinishQueueResponse> FinishQueue(const Context& context,
                                                    const v1::FinishQueueRequest& request) {
  TD_ASSIGN_OR_RETURN(const OpenedQueue queue, OpenedQueue::Open(context, request.name()));
  TD_RETURN_IF_ERROR(queue.Commit([](Queue& own) { own.Finish(); }).status());
  return v1::FinishQueueResponse();
}

}  // namespace tdserve::handlers
