// The calls that add, draw, remove, overwrite and wait for rows.

#include "core/base/names.h"
#include "core/base/text.h"
#include "proto/rpc/transport.h"
#include "server/handlers/messages.h"

namespace tdserve::handlers {
namespace {

template <typename Request>
absl::Status CheckWaitable(const Request& request, Store& store) {
  if (request.timeout_ms() < 0) return Error(Reason::kInvalidValue, "the timeout is negative");
  // A result that has gone never comes back.
  const absl::Status found = store.Read(request.name()).status();
  if (IsResult(request.name()) || ReasonOf(found) == Reason::kWrongType) return found;
  return CheckStoredName(request.name());
}

// A wait for more rows than the name keeps would never end.
absl::Status CheckCanHaveRows(const Table& table, std::string_view verb, int64_t count) {
  const int64_t most = table.max_rows().value_or(count);
  if (count <= most) return absl::OkStatus();
  return Error(Reason::kInvalidValue, "cannot ", verb, " ", count, " rows: max_rows is ", most);
}

// Gives nothing if another call has taken the rows first.
absl::StatusOr<std::optional<v1::TakeResponse>> TryTake(const Context& context,
                                                        const v1::TakeRequest& request) {
  if (!request.has_save_as()) TD_RETURN_IF_ERROR(context.store.CheckRoomForResults(1));
  bool has_too_few = false;
  const auto take = [&](Table& table) -> absl::StatusOr<Table> {
    has_too_few = table.rows() < request.count();
    if (has_too_few) return absl::AbortedError("nothing to commit");
    return table.TakeFront(request.count());
  };
  Table taken;
  const auto take_as_result = [&](Table& table) -> absl::Status {
    TD_ASSIGN_OR_RETURN(taken, take(table));
    return absl::OkStatus();
  };
  const absl::StatusOr<uint64_t> version =
      request.has_save_as() ? context.store.Move(request.name(), request.save_as(), take)
                            : context.store.Update(request.name(), Store::Change::kKeys,
                                                   std::nullopt, take_as_result);
  if (has_too_few || ReasonOf(version.status()) == Reason::kNameNotFound) return std::nullopt;
  TD_ASSIGN_OR_RETURN(auto response, WithVersion<v1::TakeResponse>(version));
  if (!request.has_save_as()) {
    // The rows must still be there for a retry.
    TD_ASSIGN_OR_RETURN(*response.mutable_result(),
                        AddResult(context, taken, *version, kOutcomeWindow));
  }
  return response;
}

}  // namespace

absl::StatusOr<Upload<v1::AppendResponse>> Append(const Context& context,
                                                  const v1::AppendRequest& request) {
  const auto max_rows = request.has_max_rows() ? std::optional(request.max_rows()) : std::nullopt;
  return Updating<v1::AppendResponse>(
      context, request, Store::Change::kAppend,
      [max_rows, hints = AppendHints{InferredKeysOf(request), request.keep_shared()}](
          Table& table, const Value& value, v1::AppendResponse& response) -> absl::Status {
        TD_ASSIGN_OR_RETURN(const TensorDict more, AsTensorDict(value));
        response.set_first_row_id(table.next_id());
        TD_RETURN_IF_ERROR(table.Append(more, max_rows, hints));
        response.set_row_count(table.rows());
        return absl::OkStatus();
      });
}

absl::StatusOr<Upload<v1::SetRowsResponse>> SetRows(const Context& context,
                                                    const v1::SetRowsRequest& request) {
  TD_ASSIGN_OR_RETURN(const ViewStep step, FromProto(request.rows()));
  const auto* index = std::get_if<RowIndex>(&step);
  if (index == nullptr) return Malformed("the step does not pick rows");
  return Updating<v1::SetRowsResponse>(
      context, request, Store::Change::kOverwriteRows,
      [index = *index, inferred = InferredKeysOf(request)](Table& table, const Value& value,
                                                           v1::SetRowsResponse&) -> absl::Status {
        TD_ASSIGN_OR_RETURN(const TensorDict values, AsTensorDict(value));
        return table.SetRows(index, values, inferred);
      });
}

absl::StatusOr<Upload<v1::UpdateRowsResponse>> UpdateRows(const Context& context,
                                                          const v1::UpdateRowsRequest& request) {
  return Updating<v1::UpdateRowsResponse>(
      context, request, Store::Change::kOverwriteRows,
      [ids = request.ids(), inferred = InferredKeysOf(request)](
          Table& table, const Value& value, v1::UpdateRowsResponse& response) -> absl::Status {
        TD_ASSIGN_OR_RETURN(const TensorDict values, AsTensorDict(value));
        TD_ASSIGN_OR_RETURN(const int64_t skipped, table.UpdateRows(ids, values, inferred));
        response.set_skipped_count(skipped);
        return absl::OkStatus();
      });
}

absl::StatusOr<Producer<v1::SampleResponse>> Sample(const Context& context,
                                                    const v1::SampleRequest& request) {
  TD_ASSIGN_OR_RETURN(const std::vector<ViewStep> steps, StepsOf(request.view()));
  TD_ASSIGN_OR_RETURN(const Version version, context.store.Read(request.view().name()));
  if (request.with_ids() && std::ranges::any_of(steps, PicksRows)) {
    return Error(Reason::kInvalidValue, "a view that picks rows has no ids");
  }
  TD_ASSIGN_OR_RETURN(const Table::Sampled sampled,
                      version.content.Sample({.count = request.count(),
                                              .replacement = !request.without_replacement(),
                                              .seed = SeedOf(request)},
                                             steps));
  v1::SampleResponse first;
  first.set_version(version.number);
  Value::List parts = {sampled.rows};
  if (request.has_padding()) {
    TD_ASSIGN_OR_RETURN(const Padded padded, sampled.rows.Pad(FromProto(request.padding())));
    parts = {padded.values, padded.lengths};
  }
  if (request.with_ids()) parts.emplace_back(HostTensor(sampled.ids));
  return StreamValue(std::move(first), parts.size() == 1 ? parts[0] : Value(parts));
}

absl::StatusOr<Awaited<v1::WaitResponse>> Wait(const Context& context,
                                               const v1::WaitRequest& request) {
  TD_RETURN_IF_ERROR(CheckWaitable(request, context.store));
  if (const auto version = context.store.Read(request.name()); version.ok())
    TD_RETURN_IF_ERROR(CheckCanHaveRows(version->content, "wait for", request.min_rows()));
  std::string goal = request.newer_than() > 0
                         ? absl::StrCat("a version after ", request.newer_than())
                         : "it to exist";
  if (request.min_rows() > 0) absl::StrAppend(&goal, " with ", request.min_rows(), " rows");
  return Awaited<v1::WaitResponse>{
      {.newer_than = request.newer_than(), .min_rows = request.min_rows()},
      std::move(goal),
      [&context](const Version& version) -> absl::StatusOr<std::optional<v1::WaitResponse>> {
        TD_RETURN_IF_ERROR(context.store.CheckRoomForResults(1));
        v1::WaitResponse response;
        TD_ASSIGN_OR_RETURN(*response.mutable_result(),
                            AddResult(context, version.content, version.number));
        return response;
      }};
}

absl::StatusOr<Awaited<v1::TakeResponse>> Take(const Context& context,
                                               const v1::TakeRequest& request) {
  TD_RETURN_IF_ERROR(CheckWaitable(request, context.store));
  if (request.count() < 1)
    return Error(Reason::kInvalidValue, "cannot take ", request.count(), " rows");
  if (request.has_save_as() && request.save_as() == request.name()) {
    return Error(Reason::kInvalidValue,
                 "saving the rows under the name that they come from would replace the others");
  }
  if (const auto version = context.store.Read(request.name()); version.ok()) {
    TD_RETURN_IF_ERROR(version->content.CheckHasRows("take from"));
    TD_RETURN_IF_ERROR(CheckCanHaveRows(version->content, "take", request.count()));
  }
  return Awaited<v1::TakeResponse>{
      {.min_rows = request.count(), .takes_rows = true},
      absl::StrCat(request.count(), " rows"),
      [&context, &request](const Version&) { return TryTake(context, request); },
      request.save_as()};
}

}  // namespace tdserve::handlers
