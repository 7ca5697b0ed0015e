#include "tdserve/remote_replay.h"

#include "client/cpp/handle.h"
#include "proto/codec/convert_replay.h"
#include "tdserve/client.h"

namespace tdserve {
namespace {

template <typename Number>
absl::StatusOr<std::vector<Number>> NumbersIn(const Value& value) {
  const auto* tensor = value.get_if<at::Tensor>();
  if (tensor == nullptr) return Malformed("the server sent no ids or probabilities");
  return CatchErrors([&]() -> absl::StatusOr<std::vector<Number>> {
    const at::Tensor on_host = tensor->cpu();
    return std::vector(on_host.const_data_ptr<Number>(),
                       on_host.const_data_ptr<Number>() + on_host.numel());
  });
}

}  // namespace

absl::StatusOr<RemoteReplay> Client::OpenReplay(std::string_view name,
                                                const ReplayOptions& options) const {
  RemoteReplay replay((*this)[name]);
  auto request = On<v1::OpenReplayRequest>(name);
  v1::ReplaySettings& settings = *request.mutable_settings();
  if (options.max_rows) settings.set_max_rows(*options.max_rows);
  if (options.alpha) settings.set_alpha(*options.alpha);
  if (options.episode) *settings.mutable_episode() = ToProto(*options.episode);
  if (options.min_rows) settings.set_min_rows(*options.min_rows);
  if (options.samples_per_insert) settings.set_samples_per_insert(*options.samples_per_insert);
  if (options.slack) settings.set_slack(*options.slack);
  if (options.durable) request.set_durable(*options.durable);
  // With nothing to create or to check, a read-only token is enough.
  TD_RETURN_IF_ERROR(settings.ByteSizeLong() == 0 && !options.durable
                         ? replay.Counts(options.call).status()
                         : CallUnary(*ConnectionOf(name), &ReplayStub::PrepareAsyncOpenReplay,
                                     request, options.call)
                               .status());
  return replay;
}

absl::StatusOr<Appended> RemoteReplay::Append(const TensorDict& rows,
                                              const ReplayAppendOptions& options) const {
  auto request = WaitingOn<v1::AppendToReplayRequest>(name(), options.timeout);
  request.mutable_priorities()->Assign(options.priorities.begin(), options.priorities.end());
  TD_ASSIGN_OR_RETURN(const v1::AppendToReplayResponse response,
                      Upload(*Handle::Of(*this).connection, &ReplayStub::PrepareAsyncAppendToReplay,
                             request, rows, options.call));
  return Appended{response.version(), response.row_count(), response.first_row_id()};
}

absl::StatusOr<ReplaySample> RemoteReplay::Sample(int64_t count,
                                                  const ReplaySampleOptions& options) const {
  RemoteTensorDict view = *this;
  if (options.select) view = Select(*options.select);
  auto request = Handle::Of(view).Reading<v1::SampleReplayRequest>();
  request.set_count(count);
  if (options.slice_len) request.set_slice_len(*options.slice_len);
  request.set_without_replacement(!options.replacement);
  if (options.seed) request.set_seed(*options.seed);
  request.set_with_info(true);
  if (options.padding) *request.mutable_padding() = ToProto(*options.padding);
  if (options.timeout != absl::InfiniteDuration())
    request.set_timeout_ms(CeilToMs(options.timeout));
  ReplaySample sample;
  const auto on_first = [&](const v1::SampleReplayResponse& first) {
    sample.min_probability = first.min_probability();
    sample.row_count = first.row_count();
  };
  TD_ASSIGN_OR_RETURN(const Value value,
                      Download(*Handle::Of(*this).connection, &ReplayStub::PrepareAsyncSampleReplay,
                               request, options.download, on_first));
  const auto* parts = value.get_if<Value::List>();
  if (parts == nullptr || parts->size() != (options.padding ? 4 : 3))
    return Malformed("the server sent no sample");
  TD_ASSIGN_OR_RETURN(sample.rows, AsTensorDict(parts->front()));
  if (options.padding) {
    TD_ASSIGN_OR_RETURN(const TensorDict lengths, AsTensorDict((*parts)[1]));
    TD_ASSIGN_OR_RETURN(sample.lengths, lengths.To(c10::kCPU));
  }
  TD_ASSIGN_OR_RETURN(sample.ids, NumbersIn<int64_t>(*(parts->end() - 2)));
  TD_ASSIGN_OR_RETURN(sample.probabilities, NumbersIn<double>(parts->back()));
  return sample;
}

BatchStream<ReplaySample> RemoteReplay::Batches(int64_t count, ReplaySampleOptions options,
                                                int prefetch) const {
  auto source = [replay = *this, count, options = std::move(options)](
                    const std::stop_token& stop) mutable -> BatchStream<ReplaySample>::Item {
    options.download.call.stop_token = stop;
    TD_ASSIGN_OR_RETURN(ReplaySample sample, replay.Sample(count, options));
    if (options.seed) ++*options.seed;
    return sample;
  };
  return {std::move(source), prefetch};
}

absl::StatusOr<UpdatedRows> RemoteReplay::UpdatePriorities(absl::Span<const int64_t> ids,
                                                           absl::Span<const double> priorities,
                                                           const CallOptions& call) const {
  auto request = On<v1::UpdatePrioritiesRequest>(name());
  request.mutable_ids()->Assign(ids.begin(), ids.end());
  request.mutable_priorities()->Assign(priorities.begin(), priorities.end());
  TD_ASSIGN_OR_RETURN(const v1::UpdatePrioritiesResponse response,
                      CallUnary(*Handle::Of(*this).connection,
                                &ReplayStub::PrepareAsyncUpdatePriorities, request, call));
  return UpdatedRows{response.version(), response.skipped_count()};
}

absl::StatusOr<ReplayCounts> RemoteReplay::Counts(const CallOptions& call) const {
  TD_ASSIGN_OR_RETURN(const v1::CountReplayResponse response,
                      CallUnary(*Handle::Of(*this).connection, &ReplayStub::PrepareAsyncCountReplay,
                                On<v1::CountReplayRequest>(name()), call));
  return FromProto(response);
}

absl::Status RemoteReplay::Clear(const CallOptions& call) const {
  return CallUnary(*Handle::Of(*this).connection, &ReplayStub::PrepareAsyncClearReplay,
                   On<v1::ClearReplayRequest>(name()), call)
      .status();
}

}  // namespace tdserve
