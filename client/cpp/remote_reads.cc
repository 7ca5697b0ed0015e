// Handles, and the calls of RemoteTensorDict that change nothing stored.

#include "client/cpp/handle.h"
#include "client/cpp/placement.h"
#include "client/cpp/requests.h"
#include "core/base/text.h"
#include "core/memory/memory.h"
#include "core/ops/get.h"
#include "proto/codec/convert.h"

namespace tdserve {
namespace {

// The two items of a reply that should be a pair.
template <typename First, typename Second>
absl::StatusOr<std::pair<First, Second>> AsPair(const Value& value) {
  const auto* list = value.get_if<Value::List>();
  if (list != nullptr && list->size() == 2 && list->back().get_if<Second>() != nullptr) {
    if constexpr (std::is_same_v<First, Value>) {
      return std::pair(list->front(), list->back().get<Second>());
    } else if (const auto* first = list->front().get_if<First>()) {
      return std::pair(*first, list->back().get<Second>());
    }
  }
  return Malformed("the server sent an unexpected ", KindName(value.kind()));
}

template <typename T>
absl::StatusOr<T> GetTyped(const RemoteTensorDict& td, const NestedKey& key,
                           const GetOptions& options, const DownloadOptions& download,
                           Kind expected) {
  TD_ASSIGN_OR_RETURN(const Value value, td.Get(key, options, download));
  if (!value.is_none()) return Expect<T>(value, key, expected);
  // Only the server knows which keys there are, and it lists them when one is demanded.
  const absl::Status listing = td.Select({key}).Stat(download.call).status();
  if (ReasonOf(listing) == Reason::kKeyNotFound) return listing;
  return Error(Reason::kKeyNotFound, "key ", key, " not found");
}

absl::StatusOr<Padded> AsPadded(const Value& value) {
  TD_ASSIGN_OR_RETURN(auto pair, AsPair<TensorDict, TensorDict>(value));
  TD_ASSIGN_OR_RETURN(TensorDict lengths, pair.second.To(c10::kCPU));
  return Padded{std::move(pair.first), std::move(lengths)};
}

struct Drawn {
  Value content;  // The rows or, if they are padded, a list of them and their lengths.
  std::vector<int64_t> ids;
};

absl::StatusOr<Drawn> Draw(const Handle& handle, v1::SampleRequest request, int64_t count,
                           const SampleOptions& options) {
  request.set_count(count);
  request.set_without_replacement(!options.replacement);
  if (options.seed) request.set_seed(*options.seed);
  request.set_with_ids(options.with_ids);
  TD_ASSIGN_OR_RETURN(Value value, Download(*handle.connection, &Stub::PrepareAsyncSample, request,
                                            options.download));
  if (!options.with_ids) return Drawn{std::move(value)};
  auto* parts = value.get_if<Value::List>();
  if (parts == nullptr || parts->size() < 2 || parts->back().kind() != Kind::kTensor)
    return Malformed("the server sent no ids");
  return CatchErrors([&]() -> absl::StatusOr<Drawn> {
    std::vector<int64_t> ids = HostValues(parts->back().get<at::Tensor>().cpu()).vec();
    parts->pop_back();
    return Drawn{parts->size() == 1 ? parts->front() : value, std::move(ids)};
  });
}

}  // namespace

c10::Device DeviceNamed(const std::string& name) {
  try {
    return {name};
  } catch (const c10::Error&) {
    return c10::kPrivateUse1;
  }
}

RemoteTensorDict Handle::ToName(std::shared_ptr<Connection> connection, std::string_view name,
                                std::optional<uint64_t> written_version) {
  auto handle = std::make_shared<Handle>(std::move(connection));
  handle->written_version = written_version;
  handle->view.set_name(name);
  return RemoteTensorDict(std::move(handle));
}

RemoteTensorDict Handle::ToResult(const v1::Result& result) const {
  auto handle = std::make_shared<Handle>(connection, v1::View(), connection->Keep(result));
  handle->view.set_name(result.name());
  return RemoteTensorDict(std::move(handle));
}

RemoteTensorDict Handle::WithStep(const ViewStep& step) const {
  auto handle = std::make_shared<Handle>(*this);
  *handle->view.add_steps() = ToProto(step);
  handle->written_version.reset();
  return RemoteTensorDict(std::move(handle));
}

RemoteTensorDict Handle::WithStepsOf(const v1::View& other) const {
  auto handle = std::make_shared<Handle>(*this);
  handle->view.mutable_steps()->MergeFrom(other.steps());
  return RemoteTensorDict(std::move(handle));
}

std::optional<uint64_t> RemoteTensorDict::written_version() const {
  return handle_->written_version;
}

absl::Status Handle::CheckCanSaveAs(std::string_view name) const {
  const std::string& owner = connection->servers()[OwnerOf(name, connection->servers())];
  if (owner == connection->address()) return absl::OkStatus();
  return Error(Reason::kInvalidValue, Quote(name), " belongs on ", Escape(owner),
               " and this data lies on ", Escape(connection->address()),
               "; give both names the same {tag}");
}

TensorDictInfo FromProto(const v1::TensorDictInfo& message, const Connection& connection) {
  return {.name = message.name(),
          .server = connection.address(),
          .version = message.version(),
          .batch_size = {message.batch_size().begin(), message.batch_size().end()},
          .dim_names = FromProto(message.dim_names()),
          .is_lazy_stack = message.kind() == v1::KIND_LAZY_STACK,
          .stack_dim = message.stack_dim(),
          .device = message.device(),
          .is_locked = message.locked(),
          .first_row_id =
              message.has_first_row_id() ? std::optional(message.first_row_id()) : std::nullopt,
          .max_rows = message.has_max_rows() ? std::optional(message.max_rows()) : std::nullopt,
          .tensor_bytes = message.tensor_bytes(),
          .expires_in = message.has_expires_in_ms() ? absl::Milliseconds(message.expires_in_ms())
                                                    : absl::InfiniteDuration(),
          .metadata = {message.metadata().begin(), message.metadata().end()},
          .is_queue = message.is_queue(),
          .is_replay = message.is_replay(),
          .is_weights = message.is_weights(),
          .is_durable = !message.has_durable() || message.durable()};
}

const std::string& RemoteTensorDict::name() const { return handle_->view.name(); }

RemoteTensorDict RemoteTensorDict::At(const NestedKey& key) const {
  return handle_->WithStep(DescendStep{key});
}

RemoteTensorDict RemoteTensorDict::Index(const RowIndex& index) const {
  return handle_->WithStep(index);
}

RemoteTensorDict RemoteTensorDict::Select(const std::vector<NestedKey>& keys,
                                          SelectOptions options) const {
  return handle_->WithStep(SelectStep{keys, options});
}

RemoteTensorDict RemoteTensorDict::Exclude(const std::vector<NestedKey>& keys) const {
  return handle_->WithStep(ExcludeStep{keys});
}

RemoteTensorDict RemoteTensorDict::IndexAlong(int64_t dim, const RowIndex& index) const {
  return handle_->WithStep(AlongStep{dim, index});
}

RemoteTensorDict RemoteTensorDict::IndexPoints(std::vector<int64_t> dims,
                                               std::vector<std::vector<int64_t>> positions) const {
  return handle_->WithStep(PointsStep{std::move(dims), std::move(positions)});
}

RemoteTensorDict RemoteTensorDict::Reshape(Shape sizes) const {
  return handle_->WithStep(ReshapeStep{std::move(sizes)});
}

RemoteTensorDict RemoteTensorDict::Flatten(int64_t start_dim, int64_t end_dim) const {
  return handle_->WithStep(FlattenStep{start_dim, end_dim});
}

RemoteTensorDict RemoteTensorDict::Unflatten(int64_t dim, Shape sizes) const {
  return handle_->WithStep(UnflattenStep{dim, std::move(sizes)});
}

RemoteTensorDict RemoteTensorDict::Squeeze(std::optional<int64_t> dim) const {
  return handle_->WithStep(SqueezeStep{dim});
}

RemoteTensorDict RemoteTensorDict::Unsqueeze(int64_t dim) const {
  return handle_->WithStep(UnsqueezeStep{dim});
}

RemoteTensorDict RemoteTensorDict::Narrow(std::vector<NarrowRange> ranges) const {
  return handle_->WithStep(NarrowStep{std::move(ranges)});
}

absl::StatusOr<TensorDictInfo> RemoteTensorDict::Stat(const CallOptions& call) const {
  TD_ASSIGN_OR_RETURN(const v1::StatResponse response,
                      CallUnary(*handle_->connection, &Stub::PrepareAsyncStat,
                                handle_->Reading<v1::StatRequest>(), call));
  return FromProto(response.info(), *handle_->connection);
}

absl::StatusOr<Description> RemoteTensorDict::Describe(const CallOptions& call) const {
  TD_ASSIGN_OR_RETURN(const std::vector<v1::DescribeResponse> replies,
                      Collect(*handle_->connection, &Stub::PrepareAsyncDescribe,
                              handle_->Reading<v1::DescribeRequest>(), call));
  if (replies.empty()) return Malformed("the server sent no description");
  Description description{FromProto(replies.front().info(), *handle_->connection)};
  const c10::Device device = DeviceNamed(description.info.device);
  for (const v1::DescribeResponse& reply : replies) {
    for (const v1::EntryInfo& entry : reply.entries()) {
      TD_ASSIGN_OR_RETURN(description.entries.emplace_back(), FromProto(entry, device));
    }
  }
  return description;
}

RemoteKeysView RemoteTensorDict::Keys(KeysOptions options) const {
  return {*this, std::move(options)};
}

absl::StatusOr<std::vector<NestedKey>> RemoteKeysView::List(const CallOptions& call) const {
  const Handle& handle = Handle::Of(td_);
  auto request = handle.Reading<v1::KeysRequest>();
  *request.mutable_filter() = ToProto(options_);
  request.set_sort(options_.sort);
  TD_RETURN_IF_ERROR(CheckRequest(request));
  std::vector<NestedKey> keys;
  // Not Collect: the replies take far more memory than the keys, so only one is kept at a time.
  const auto add = [&](const v1::KeysResponse& reply, const auto& /*read_payload*/) {
    for (const v1::Key& key : reply.keys()) keys.push_back(FromProto(key));
    return true;
  };
  TD_RETURN_IF_ERROR(Retry(*handle.connection, call, Effect::kReads, [&](const RequestId&) {
    keys.clear();
    return AttemptStream(*handle.connection, &Stub::PrepareAsyncKeys, request, call, add);
  }));
  return keys;
}

absl::StatusOr<bool> RemoteKeysView::Contains(const NestedKey& key, const CallOptions& call) const {
  const Handle& handle = Handle::Of(td_);
  auto request = handle.Reading<v1::ContainsKeyRequest>();
  *request.mutable_filter() = ToProto(options_);
  *request.mutable_key() = ToProto(key);
  TD_ASSIGN_OR_RETURN(const v1::ContainsKeyResponse response,
                      CallUnary(*handle.connection, &Stub::PrepareAsyncContainsKey, request, call));
  return response.contains();
}

absl::StatusOr<Value> RemoteTensorDict::Get(const NestedKey& key, const GetOptions& options,
                                            const DownloadOptions& download) const {
  TD_ASSIGN_OR_RETURN(Value value, Download(*handle_->connection, &Stub::PrepareAsyncGet,
                                            Getting(*handle_, key, options), download));
  if (value.is_none() && options.default_value) return *options.default_value;
  return value;
}

absl::StatusOr<at::Tensor> RemoteTensorDict::GetTensor(const NestedKey& key,
                                                       const DownloadOptions& download) const {
  return GetTyped<at::Tensor>(*this, key, TypedGetOptions(), download, Kind::kTensor);
}

absl::StatusOr<at::Tensor> RemoteTensorDict::GetPadded(const NestedKey& key,
                                                       const PadOptions& options,
                                                       const DownloadOptions& download) const {
  return GetTyped<at::Tensor>(*this, key, TypedGetOptions(GetAs::kPaddedTensor, options), download,
                              Kind::kTensor);
}

absl::StatusOr<JaggedTensor> RemoteTensorDict::GetJagged(const NestedKey& key,
                                                         const DownloadOptions& download) const {
  return GetTyped<JaggedTensor>(*this, key, TypedGetOptions(GetAs::kJaggedTensor), download,
                                Kind::kJaggedTensor);
}

absl::StatusOr<NonTensor> RemoteTensorDict::GetNonTensor(const NestedKey& key,
                                                         const DownloadOptions& download) const {
  return GetTyped<NonTensor>(*this, key, TypedGetOptions(), download, Kind::kNonTensorData);
}

absl::StatusOr<TensorDict> RemoteTensorDict::Fetch(const DownloadOptions& download) const {
  TD_ASSIGN_OR_RETURN(const Value value, Download(*handle_->connection, &Stub::PrepareAsyncFetch,
                                                  handle_->Reading<v1::FetchRequest>(), download));
  return AsTensorDict(value);
}

absl::StatusOr<Padded> RemoteTensorDict::FetchPadded(const PadOptions& options,
                                                     const DownloadOptions& download) const {
  auto request = handle_->Reading<v1::FetchRequest>();
  *request.mutable_padding() = ToProto(options);
  TD_ASSIGN_OR_RETURN(const Value value,
                      Download(*handle_->connection, &Stub::PrepareAsyncFetch, request, download));
  return AsPadded(value);
}

absl::StatusOr<Sampled> RemoteTensorDict::Sample(int64_t count,
                                                 const SampleOptions& options) const {
  TD_ASSIGN_OR_RETURN(Drawn drawn,
                      Draw(*handle_, handle_->Reading<v1::SampleRequest>(), count, options));
  TD_ASSIGN_OR_RETURN(TensorDict rows, AsTensorDict(drawn.content));
  return Sampled{std::move(rows), std::move(drawn.ids)};
}

absl::StatusOr<PaddedSample> RemoteTensorDict::SamplePadded(int64_t count,
                                                            const PadOptions& padding,
                                                            const SampleOptions& options) const {
  auto request = handle_->Reading<v1::SampleRequest>();
  *request.mutable_padding() = ToProto(padding);
  TD_ASSIGN_OR_RETURN(Drawn drawn, Draw(*handle_, std::move(request), count, options));
  TD_ASSIGN_OR_RETURN(Padded padded, AsPadded(drawn.content));
  return PaddedSample{std::move(padded.values), std::move(padded.lengths), std::move(drawn.ids)};
}

absl::StatusOr<RemoteGrouped> RemoteTensorDict::GroupBy(const NestedKey& key,
                                                        const DownloadOptions& download) const {
  auto request = handle_->Reading<v1::GroupByRequest>();
  *request.mutable_key() = ToProto(key);
  RemoteTensorDict rows = *this;
  RemoteTensorDict indices = *this;
  const auto keep_results = [&](const v1::GroupByResponse& first) {
    rows = handle_->ToResult(first.rows());
    indices = handle_->ToResult(first.indices());
  };
  TD_ASSIGN_OR_RETURN(const Value value, Download(*handle_->connection, &Stub::PrepareAsyncGroupBy,
                                                  request, download, keep_results));
  TD_ASSIGN_OR_RETURN(auto pair, AsPair<Value, at::Tensor>(value));
  return CatchErrors([&]() -> absl::StatusOr<RemoteGrouped> {
    return RemoteGrouped{std::move(pair.first),
                         Groups(std::move(rows), HostValues(pair.second.cpu()).vec()),
                         std::move(indices)};
  });
}

absl::StatusOr<Groups<TensorDict>> RemoteGrouped::Fetch(const DownloadOptions& download) const {
  TD_ASSIGN_OR_RETURN(TensorDict rows, groups.rows().Fetch(download));
  return Groups(std::move(rows), groups.offsets());
}

absl::StatusOr<PaddedGroups> RemoteGrouped::FetchPadded(const PadOptions& options,
                                                        const DownloadOptions& download) const {
  TD_ASSIGN_OR_RETURN(Padded padded, groups.rows().FetchPadded(options, download));
  TD_ASSIGN_OR_RETURN(TensorDict lengths, TensorDict::Create({groups.offsets().back()}));
  TD_RETURN_IF_ERROR(lengths.Update(padded.lengths));
  return PaddedGroups{{std::move(padded.values), groups.offsets()},
                      {std::move(lengths), groups.offsets()}};
}

absl::StatusOr<at::Tensor> RemoteGrouped::FetchIndices(const DownloadOptions& download) const {
  return indices_.GetTensor("indices", download);
}

absl::StatusOr<RemoteTensorDict> RemoteTensorDict::Snapshot(const CallOptions& call) const {
  TD_ASSIGN_OR_RETURN(const v1::SnapshotResponse response,
                      CallUnary(*handle_->connection, &Stub::PrepareAsyncSnapshot,
                                handle_->Reading<v1::SnapshotRequest>(), call));
  return handle_->ToResult(response.result());
}

}  // namespace tdserve
