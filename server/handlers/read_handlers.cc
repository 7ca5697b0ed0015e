#include <algorithm>

#include "core/base/limits.h"
#include "server/handlers/messages.h"

namespace tdserve::handlers {
namespace {

constexpr int kMaxPageSize = 1000;
constexpr size_t kListBytesPerMessage = size_t{1} << 20;
// It fits a socket's buffer, so that the next message is made while the client parses this one.
constexpr size_t kStreamedBytesPerMessage = size_t{64} << 10;

v1::TensorDictInfo InfoOfQueue(std::string_view name, const Version& version) {
  v1::TensorDictInfo info;
  info.set_name(name);
  info.set_version(version.number);
  info.set_kind(v1::KIND_TENSORDICT);
  info.set_is_queue(true);
  info.add_dim_names();
  if (!version.is_durable) info.set_durable(false);
  if (const auto max_rows = version.queue->settings().max_rows) info.set_max_rows(*max_rows);
  version.queue->Read([&](const Queue& queue) {
    info.add_batch_size(queue.size());
    info.set_device(queue.store().device().str());
    for (const RowStore::Column& column : queue.store().columns()) {
      if (IsTensor(column.model.kind()))
        info.set_tensor_bytes(info.tensor_bytes() + column.held_bytes);
    }
  });
  return info;
}

absl::StatusOr<v1::TensorDictInfo> InfoOf(std::string_view name, const Version& version,
                                          absl::Time now) {
  if (version.queue != nullptr) return InfoOfQueue(name, version);
  TD_ASSIGN_OR_RETURN(const TensorDict td, version.content.Header());
  v1::TensorDictInfo info;
  info.set_name(name);
  info.set_is_replay(version.replay != nullptr);
  info.set_is_weights(MarksWeights(version.metadata));
  info.set_version(version.number);
  info.set_kind(ToProto(Value(td).kind()));
  info.mutable_batch_size()->Assign(td.batch_size().begin(), td.batch_size().end());
  *info.mutable_dim_names() = ToProto(td.names());
  info.set_stack_dim(td.stack_dim());
  info.set_device(td.device().value_or(c10::kCPU).str());
  info.set_locked(version.locked);
  if (!version.is_durable) info.set_durable(false);
  if (const auto& ids = version.content.ids()) info.set_first_row_id(ids->first);
  if (const auto max_rows = version.content.max_rows()) info.set_max_rows(*max_rows);
  if (version.expires != absl::InfiniteFuture())
    info.set_expires_in_ms(absl::ToInt64Milliseconds(version.expires - now));
  return info;
}

// Streams `items` through the repeated field that `field` gives.
template <typename Response, typename Item, typename Message>
Producer<Response> StreamItems(Response first, std::vector<Item> items,
                               Repeated<Message>* (Response::*field)()) {
  return {[first = std::move(first), items = std::move(items), field,
           next = size_t{0}](Response& response) mutable {
    response.MergeFrom(std::exchange(first, {}));
    for (size_t bytes = 0; next < items.size() && bytes < kStreamedBytesPerMessage; ++next) {
      Message& message = *(response.*field)()->Add();
      if constexpr (std::is_same_v<Item, NestedKey>) {  // In place, to use the message's memory.
        ToProto(items[next], message);
      } else {
        message = ToProto(items[next]);
      }
      bytes += message.ByteSizeLong() + 4;
    }
    return next < items.size();
  }};
}

}  // namespace

absl::StatusOr<std::vector<ViewStep>> StepsOf(const v1::View& view) {
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_view_steps, view.steps_size(), "steps in a view"));
  std::vector<ViewStep> steps;
  for (const v1::Step& message : view.steps()) {
    TD_ASSIGN_OR_RETURN(ViewStep step, FromProto(message));
    steps.push_back(std::move(step));
  }
  return steps;
}

absl::StatusOr<Version> Resolve(const Context& context, const v1::View& view,
                                const Demand& demand) {
  TD_ASSIGN_OR_RETURN(const std::vector<ViewStep> steps, StepsOf(view));
  TD_ASSIGN_OR_RETURN(Version version, context.store.Read(view.name()));
  if (!steps.empty()) {
    TD_ASSIGN_OR_RETURN(version.content, version.content.View(steps, demand));
  }
  return version;
}

absl::StatusOr<v1::Result> AddResult(const Context& context, const Table& content, uint64_t version,
                                     absl::Duration unused_for) {
  v1::Result result;
  TD_ASSIGN_OR_RETURN(*result.mutable_name(),
                      context.store.AddResult(content, version, unused_for));
  result.set_version(version);
  result.set_ttl_ms(absl::ToInt64Milliseconds(context.store.result_ttl()));
  return result;
}

absl::StatusOr<v1::ListResponse> List(const Context& context, const v1::ListRequest& request) {
  if (request.page_size() < 0) return Error(Reason::kInvalidValue, "the page size is negative");
  const int size =
      request.page_size() == 0 ? kMaxPageSize : std::min(request.page_size(), kMaxPageSize);
  v1::ListResponse response;
  size_t bytes = 0;
  for (const auto& [name, version] : context.store.List(request.page_token(), size + 1)) {
    if (response.tensordicts_size() == size || bytes > kListBytesPerMessage) {
      response.set_next_page_token(response.tensordicts().rbegin()->name());
      break;
    }
    v1::TensorDictInfo& info = *response.add_tensordicts();
    TD_ASSIGN_OR_RETURN(info, InfoOf(name, version, context.store.Now()));
    if (!info.is_queue()) info.set_tensor_bytes(version.content.TensorBytes());
    bytes += info.ByteSizeLong();
  }
  return response;
}

absl::StatusOr<v1::StatResponse> Stat(const Context& context, const v1::StatRequest& request) {
  absl::StatusOr<Version> found = Resolve(context, request.view(), Demand::MetadataOnly());
  if (ReasonOf(found.status()) == Reason::kWrongType && request.view().steps().empty())
    found = context.store.ReadQueue(request.view().name());
  TD_ASSIGN_OR_RETURN(const Version version, std::move(found));
  v1::StatResponse response;
  TD_ASSIGN_OR_RETURN(*response.mutable_info(),
                      InfoOf(request.view().name(), version, context.store.Now()));
  return response;
}

absl::StatusOr<Producer<v1::DescribeResponse>> Describe(const Context& context,
                                                        const v1::DescribeRequest& request) {
  TD_ASSIGN_OR_RETURN(const Version version,
                      Resolve(context, request.view(), Demand::MetadataOnly()));
  v1::DescribeResponse first;
  TD_ASSIGN_OR_RETURN(*first.mutable_info(),
                      InfoOf(request.view().name(), version, context.store.Now()));
  TD_ASSIGN_OR_RETURN(std::vector<EntryInfo> entries, version.content.Describe());
  first.mutable_info()->set_tensor_bytes(version.content.TensorBytes());
  if (const auto& metadata = version.metadata)
    first.mutable_info()->mutable_metadata()->insert(metadata->items.begin(),
                                                     metadata->items.end());
  return StreamItems(std::move(first), std::move(entries), &v1::DescribeResponse::mutable_entries);
}

absl::StatusOr<Producer<v1::KeysResponse>> Keys(const Context& context,
                                                const v1::KeysRequest& request) {
  TD_ASSIGN_OR_RETURN(KeysOptions options, FromProto(request.filter()));
  options.sort = request.sort();
  TD_ASSIGN_OR_RETURN(const Version version,
                      Resolve(context, request.view(), Demand::MetadataOnly()));
  TD_ASSIGN_OR_RETURN(const TensorDict outline, version.content.Outline());
  return StreamItems(v1::KeysResponse(), outline.Keys(std::move(options)).List(),
                     &v1::KeysResponse::mutable_keys);
}

absl::StatusOr<v1::ContainsKeyResponse> ContainsKey(const Context& context,
                                                    const v1::ContainsKeyRequest& request) {
  TD_ASSIGN_OR_RETURN(KeysOptions options, FromProto(request.filter()));
  TD_ASSIGN_OR_RETURN(const Version version,
                      Resolve(context, request.view(), Demand::MetadataOnly()));
  TD_ASSIGN_OR_RETURN(const TensorDict outline, version.content.Outline());
  TD_ASSIGN_OR_RETURN(const bool contains,
                      outline.Keys(std::move(options)).Contains(FromProto(request.key())));
  v1::ContainsKeyResponse response;
  response.set_contains(contains);
  return response;
}

absl::StatusOr<Producer<v1::GetResponse>> Get(const Context& context,
                                              const v1::GetRequest& request) {
  const NestedKey key = FromProto(request.key());
  GetOptions options{.padding = FromProto(request.padding())};
  TD_ASSIGN_OR_RETURN(options.as, FromProto(request.form()));
  if (request.has_default()) options.default_value = Value();
  TD_ASSIGN_OR_RETURN(const Version version, Resolve(context, request.view(), Demand::Entry(key)));
  // What is sent as it is stored need not be joined first.
  Pieces pieces;
  const auto which = options.as == GetAs::kStored ? Table::InPieces::kAll : Table::InPieces::kDense;
  TD_ASSIGN_OR_RETURN(const TensorDict td,
                      version.content.Join(Demand::Entry(key), &pieces, which));
  TD_ASSIGN_OR_RETURN(const Value value, td.Get(key, options));
  v1::GetResponse first;
  first.set_version(version.number);
  return StreamValue(std::move(first), value, pieces);
}

absl::StatusOr<Producer<v1::FetchResponse>> Fetch(const Context& context,
                                                  const v1::FetchRequest& request) {
  TD_ASSIGN_OR_RETURN(const Version version,
                      Resolve(context, request.view(), Demand::Everything()));
  v1::FetchResponse first;
  first.set_version(version.number);
  Pieces pieces;
  const auto which = request.has_padding() ? Table::InPieces::kDense : Table::InPieces::kAll;
  TD_ASSIGN_OR_RETURN(const TensorDict td,
                      version.content.Join(Demand::Everything(), &pieces, which));
  if (!request.has_padding()) return StreamValue(std::move(first), td, pieces);
  TD_ASSIGN_OR_RETURN(const Padded padded, td.Pad(FromProto(request.padding())));
  return StreamValue(std::move(first), Value(Value::List{padded.values, padded.lengths}), pieces);
}

absl::StatusOr<Producer<v1::GroupByResponse>> GroupBy(const Context& context,
                                                      const v1::GroupByRequest& request) {
  TD_RETURN_IF_ERROR(context.store.CheckRoomForResults(2));
  TD_ASSIGN_OR_RETURN(const Version version,
                      Resolve(context, request.view(), Demand::Everything()));
  TD_ASSIGN_OR_RETURN(const Grouped grouped, version.content.GroupBy(FromProto(request.key())));
  TD_ASSIGN_OR_RETURN(
      TensorDict indices,
      TensorDict::FromEntries({{"indices", grouped.indices}}, {grouped.indices.size(0)},
                              {.device = grouped.indices.device()}));
  v1::GroupByResponse first;
  TD_ASSIGN_OR_RETURN(*first.mutable_rows(),
                      AddResult(context, Table(grouped.groups.rows()), version.number));
  TD_ASSIGN_OR_RETURN(*first.mutable_indices(),
                      AddResult(context, Table(std::move(indices)), version.number));
  return StreamValue(std::move(first),
                     Value(Value::List{grouped.values, HostTensor(grouped.groups.offsets())}));
}

absl::StatusOr<v1::SnapshotResponse> Snapshot(const Context& context,
                                              const v1::SnapshotRequest& request) {
  TD_RETURN_IF_ERROR(context.store.CheckRoomForResults(1));
  TD_ASSIGN_OR_RETURN(Version version, Resolve(context, request.view(), Demand::Everything()));
  v1::SnapshotResponse response;
  TD_ASSIGN_OR_RETURN(*response.mutable_result(),
                      AddResult(context, version.content, version.number));
  return response;
}

absl::StatusOr<v1::RenewResponse> Renew(const Context& context, const v1::RenewRequest& request) {
  for (const std::string& name : request.names()) context.store.Renew(name);
  return v1::RenewResponse();
}

absl::StatusOr<v1::ReleaseResponse> Release(const Context& context,
                                            const v1::ReleaseRequest& request) {
  for (const std::string& name : request.names()) context.store.Release(name);
  return v1::ReleaseResponse();
}

absl::StatusOr<v1::GetStatusResponse> GetStatus(const Context& context,
                                                const v1::GetStatusRequest& request) {
  v1::GetStatusResponse response = context.monitor.Report();
  response.set_instance_id(context.instance_id);
  if (request.with_holders()) context.monitor.AddHolders(response);
  return response;
}

absl::StatusOr<v1::OpenLaneResponse> OpenLane(const Context& context,
                                              const v1::OpenLaneRequest& /*request*/) {
  return context.tickets.Issue(Rights::kReadWrite, context.store.Now());
}

absl::StatusOr<v1::OpenLaneResponse> OpenLaneToRead(const Context& context,
                                                    const v1::OpenLaneRequest& /*request*/) {
  return context.tickets.Issue(Rights::kRead, context.store.Now());
}

}  // namespace tdserve::handlers
