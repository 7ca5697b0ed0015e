// The calls of replay buffers.

#include <span>

#include <ATen/ops/from_blob.h>

#include "proto/codec/convert_replay.h"
#include "server/handlers/messages.h"

namespace tdserve::handlers {
namespace {

absl::Status CheckSameSettings(const ReplaySettings& own, const ReplaySettings& given) {
  absl::Status status;
  const auto compare = [&]<typename T>(std::string_view name, T ReplaySettings::* setting) {
    const auto text = [](const T& value) -> std::string {
      if constexpr (std::is_arithmetic_v<T>) {
        return absl::StrCat(value);
      } else {
        return value ? absl::StrCat(*value) : "None";
      }
    };
    if (own.*setting == given.*setting) return;
    status.Update(Error(Reason::kInvalidValue, "it exists with ", name, " ", text(own.*setting),
                        ", and not ", text(given.*setting)));
  };
  compare("max_rows", &ReplaySettings::max_rows);
  compare("alpha", &ReplaySettings::alpha);
  compare("episode", &ReplaySettings::episode);
  compare("min_rows", &ReplaySettings::min_rows);
  compare("samples_per_insert", &ReplaySettings::samples_per_insert);
  compare("slack", &ReplaySettings::slack);
  return status;
}

// What a call keeps between its attempts.
struct Waiter {
  std::shared_ptr<LiveReplay> replay;  // Keeps the count that `token` is in.
  WaitingCount::Token token;
  std::string shortfall;
};

// Before the draw, so that a sample with a wrong key is not counted.
absl::Status CheckKeys(const Table& table, std::vector<ViewStep> steps) {
  if (steps.empty() || table.rows() == 0) return absl::OkStatus();
  steps.insert(steps.begin(), RowIndex(Slice{0, 1}));
  return table.View(steps, Demand::MetadataOnly()).status();
}

// The reply's value, as SampleReplayResponse describes it.
absl::StatusOr<Value::List> Gather(const Table& table, const v1::SampleReplayRequest& request,
                                   Replay::Drawn drawn) {
  TD_ASSIGN_OR_RETURN(std::vector<ViewStep> steps, StepsOf(request.view()));
  at::Tensor ids = HostTensor(drawn.rows);
  const int64_t first_id = table.ids().value_or(RowIds()).first;
  for (int64_t& id : std::span(ids.mutable_data_ptr<int64_t>(), drawn.rows.size())) id += first_id;
  steps.insert(steps.begin(), RowIndex::Rows(std::move(drawn.rows)));
  TD_ASSIGN_OR_RETURN(const Table picked, table.View(steps, Demand::Everything()));
  TD_ASSIGN_OR_RETURN(const TensorDict rows, picked.Join(Demand::Everything()));
  Value::List parts = {rows};
  if (request.has_padding()) {
    TD_ASSIGN_OR_RETURN(const Padded padded, rows.Pad(FromProto(request.padding())));
    // The lengths get the rows' batch size, so that they can be cut into slices too.
    TD_ASSIGN_OR_RETURN(TensorDict lengths, TensorDict::Create({RowCount(rows)}));
    TD_RETURN_IF_ERROR(lengths.Update(padded.lengths));
    parts = {padded.values, lengths};
  }
  if (request.has_slice_len()) {
    const Shape sizes = {request.count(), request.slice_len()};
    for (Value& part : parts) {
      TD_ASSIGN_OR_RETURN(part, part.get<TensorDict>().Unflatten(0, sizes));
    }
    ids = ids.view(sizes);
  }
  if (!request.with_info()) return parts;
  parts.emplace_back(ids);
  parts.emplace_back(
      at::from_blob(drawn.probabilities.data(), {request.count()}, at::kDouble).clone());
  return parts;
}

// It gathers at its first message, by when the name's turn has passed on.
Producer<v1::SampleReplayResponse> Sending(Table table, const v1::SampleReplayRequest& request,
                                           Replay::Drawn drawn) {
  using Reply = Producer<v1::SampleReplayResponse>;
  const auto reply = std::make_shared<Reply>();
  auto next = [reply, table = std::move(table), &request, drawn = std::move(drawn)](
                  v1::SampleReplayResponse& response) mutable -> absl::StatusOr<bool> {
    if (!reply->next) {
      v1::SampleReplayResponse first;
      first.set_row_count(table.rows());
      first.set_min_probability(drawn.min_probability);
      TD_ASSIGN_OR_RETURN(Value::List parts,
                          Gather(std::exchange(table, {}), request, std::move(drawn)));
      TD_ASSIGN_OR_RETURN(*reply, StreamValue(std::move(first), Value(std::move(parts))));
    }
    return reply->next(response);
  };
  return {std::move(next), [reply] {
            if (reply->pause) reply->pause();
          }};
}

}  // namespace

absl::StatusOr<v1::OpenReplayResponse> OpenReplay(const Context& context,
                                                  const v1::OpenReplayRequest& request) {
  const v1::ReplaySettings& given = request.settings();
  const absl::StatusOr<Version> version = context.store.ReadReplay(request.name());
  if (version.ok()) {
    const ReplaySettings& own = version->replay->settings();
    TD_RETURN_IF_ERROR(CheckSameSettings(own, FromProto(given, own)));
    TD_RETURN_IF_ERROR(CheckDurable(DurableOf(request), *version));
    return v1::OpenReplayResponse();
  }
  if (!given.has_max_rows())
    return WithContext(version.status(), "a new replay buffer needs max_rows");
  ReplaySettings settings = FromProto(given, {});
  if (!given.has_slack())
    settings.slack = given.samples_per_insert() * static_cast<double>(settings.min_rows);
  TD_ASSIGN_OR_RETURN(Replay replay, Replay::Create(std::move(settings)));
  TD_RETURN_IF_ERROR(
      context.store.MakeReplay(request.name(), std::move(replay), DurableOf(request)));
  return v1::OpenReplayResponse();
}

absl::StatusOr<v1::CountReplayResponse> CountReplay(const Context& context,
                                                    const v1::CountReplayRequest& request) {
  TD_ASSIGN_OR_RETURN(const Version version, context.store.ReadReplay(request.name()));
  return ToProto(version.replay->Count());
}

absl::StatusOr<Upload<Blocking<v1::AppendToReplayResponse>>> AppendToReplay(
    const Context& context, const v1::AppendToReplayRequest& request) {
  using Work = Blocking<v1::AppendToReplayResponse>;
  struct Appending : Waiter {
    std::string name;
    AppendHints hints;
    std::vector<double> priorities;
    TensorDict rows;
  };
  TD_ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutOf(request));
  TD_ASSIGN_OR_RETURN(const Version version, context.store.ReadReplay(request.name()));
  const c10::Device device = version.content.device().value_or(context.device);
  TD_ASSIGN_OR_RETURN(Value source, SourceOf(context, request, device));
  const auto call = std::make_shared<Appending>();
  call->name = request.name();
  call->hints = {InferredKeysOf(request), /*keep_shared=*/true};
  call->priorities.assign(request.priorities().begin(), request.priorities().end());

  const auto commit = [&context, call]() -> absl::StatusOr<v1::AppendToReplayResponse> {
    v1::AppendToReplayResponse response;
    const auto append = [&](Table& table) -> absl::Status {
      response.set_first_row_id(table.next_id());
      TD_RETURN_IF_ERROR(table.Append(call->rows, std::nullopt, call->hints));
      response.set_row_count(table.rows());
      return absl::OkStatus();
    };
    TD_ASSIGN_OR_RETURN(const uint64_t number,
                        context.store.Update(call->name, Store::Change::kAppend, std::nullopt,
                                             append, call->priorities));
    response.set_version(number);
    return response;
  };
  const auto prepare = [&context, call, commit]() -> absl::StatusOr<Work::Commit> {
    bool must_wait = false;
    TD_RETURN_IF_ERROR(
        context.store.UseReplay(call->name, [&](const Version& now, const Replay& replay) {
          must_wait = replay.MustAppendWait() && !context.store.is_redoing();
          if (must_wait) call->shortfall = replay.DescribeBacklog();
          if (must_wait && !call->token)
            call->token = (call->replay = now.replay)->NoteWaitingAppend();
          return absl::OkStatus();
        }));
    return must_wait ? Work::Commit() : commit;
  };
  const auto begin = [call, prepare, timeout](const Value& value) -> absl::StatusOr<Work> {
    TD_ASSIGN_OR_RETURN(call->rows, AsTensorDict(value));
    return Work{prepare, [call] { return call->shortfall; }, timeout};
  };
  return Upload<Work>{device, begin, std::move(source)};
}

absl::StatusOr<Blocking<Producer<v1::SampleReplayResponse>>> SampleReplay(
    const Context& context, const v1::SampleReplayRequest& request) {
  using Work = Blocking<Producer<v1::SampleReplayResponse>>;
  TD_ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutOf(request));
  TD_ASSIGN_OR_RETURN(const std::vector<ViewStep> steps, StepsOf(request.view()));
  if (std::ranges::any_of(steps, PicksRows))
    return Error(Reason::kInvalidValue, "a view that picks rows has no priorities");
  const Replay::Request asked{.count = request.count(),
                              .slice_len = request.has_slice_len() ? request.slice_len() : 1,
                              .replacement = !request.without_replacement(),
                              .seed = SeedOf(request)};
  const auto call = std::make_shared<Waiter>();
  const auto prepare = [&context, &request, asked, steps, call]() -> absl::StatusOr<Work::Commit> {
    const std::string& name = request.view().name();
    Work::Commit commit;
    TD_RETURN_IF_ERROR(context.store.UseReplay(name, [&](const Version& version, Replay& replay) {
      TD_RETURN_IF_ERROR(replay.Check(asked));
      TD_RETURN_IF_ERROR(CheckKeys(version.content, steps));
      const bool appends_waited = replay.MustAppendWait();
      if (std::optional<Replay::Drawn> drawn = replay.Draw(asked)) {
        commit = [reply = Sending(version.content, request, *std::move(drawn))]() mutable {
          return std::move(reply);
        };
      } else {
        call->shortfall = replay.DescribeShortfall(asked);
        if (!call->token) call->token = (call->replay = version.replay)->NoteWaitingSample();
      }
      if (appends_waited && !replay.MustAppendWait()) context.store.waitlists().NoteChange(name);
      return absl::OkStatus();
    }));
    return commit;
  };
  return Work{prepare, [call] { return call->shortfall; }, timeout};
}

absl::StatusOr<v1::UpdatePrioritiesResponse> UpdatePriorities(
    const Context& context, const v1::UpdatePrioritiesRequest& request) {
  v1::UpdatePrioritiesResponse response;
  TD_RETURN_IF_ERROR(context.store.UseReplay(
      request.name(), [&](const Version& version, Replay& replay) -> absl::Status {
        TD_RETURN_IF_ERROR(
            replay.CheckNewPriorities(version.content, request.ids(), request.priorities()));
        TD_RETURN_IF_ERROR(context.store.RecordChange(
            {.name = request.name(), .sampled_rows = replay.Count().sampled}));
        TD_ASSIGN_OR_RETURN(
            const int64_t skipped,
            replay.SetPriorities(version.content, request.ids(), request.priorities()));
        response.set_skipped_count(skipped);
        response.set_version(version.number);
        return absl::OkStatus();
      }));
  context.store.waitlists().NoteChange(
      request.name());  // A sample may wait for a priority above 0.
  return response;
}

absl::StatusOr<v1::ClearReplayResponse> ClearReplay(const Context& context,
                                                    const v1::ClearReplayRequest& request) {
  TD_ASSIGN_OR_RETURN(const Version version, context.store.ReadReplay(request.name()));
  const auto clear = [&](Table& table) {
    const int64_t next_id = std::exchange(table, {}).next_id();
    table.set_ids({.first = next_id});
    table.set_max_rows(version.replay->settings().max_rows);
    return absl::OkStatus();
  };
  TD_RETURN_IF_ERROR(
      context.store.Update(request.name(), Store::Change::kKeys, std::nullopt, clear).status());
  TD_RETURN_IF_ERROR(context.store.UseReplay(request.name(), [](const Version&, Replay& replay) {
    replay.ResetCounts();
    return absl::OkStatus();
  }));
  return v1::ClearReplayResponse();
}

}  // namespace tdserve::handlers
