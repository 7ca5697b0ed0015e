#include "core/base/limits.h"
#include "core/base/text.h"
#include "core/ops/flatten.h"
#include "server/durability/name_properties.h"
#include "server/handlers/messages.h"
#include "server/runtime/rights.h"

namespace tdserve::handlers {
namespace {

template <typename Request>
Store::PutOptions PutOptionsOf(const Request& request) {
  return {
      .expected_version = ExpectedVersion(request),
      .ttl = request.has_ttl_ms() ? absl::Milliseconds(request.ttl_ms()) : absl::InfiniteDuration(),
      .is_durable = DurableOf(request).value_or(true)};
}

template <typename Request>
std::string_view SeparatorOf(const Request& request) {
  return request.has_separator() ? std::string_view(request.separator()) : ".";
}

using TensorDicts = absl::StatusOr<std::vector<TensorDict>>;

// The outcome of an operation that changed `td` itself.
TensorDicts Changed(const absl::Status& status, const TensorDict& td) {
  TD_RETURN_IF_ERROR(status);
  return std::vector{td};
}

// Wraps a value as the operand of an operation on `table`, from which Unwrap gets it back.
absl::StatusOr<Table> AsOperand(const Value& value, const Table& table) {
  const Shape batch_size = table.is_whole() ? Shape{} : Shape{table.rows()};
  TensorDict wrapper = TensorDict::Create(batch_size).value();
  TD_RETURN_IF_ERROR(SetEntry(wrapper, {""}, value));
  return Table(std::move(wrapper));
}

Value Unwrap(const TensorDict& operand) {
  const Value* value = EntriesOf(operand).Find("");
  return value != nullptr ? *value : Value();
}

// Runs an operation on keys, on a view or in place on its name, and keeps its outcomes as results,
// of which there are `parts` beside the last. `operand`, if it is not null, is a whole value for
// the operation.
template <typename Request>
absl::StatusOr<v1::SplitKeysResponse> Reorganise(const Context& context, const Request& request,
                                                 int parts, const v1::ValueChunk* operand,
                                                 Table::KeyOperation operation) {
  TD_RETURN_IF_ERROR(context.store.CheckRoomForResults(request.inplace() ? parts : parts + 1));
  std::vector<Table> outcomes;
  const auto run = [&](Table& table) -> absl::Status {
    std::optional<Table> wrapped;
    if (operand != nullptr) {
      TD_ASSIGN_OR_RETURN(const Value value,
                          DecodeWhole(*operand, table.device().value_or(context.device)));
      if (!value.is_none()) {
        TD_ASSIGN_OR_RETURN(wrapped, AsOperand(value, table));
      }
    }
    const Table* given = wrapped ? &*wrapped : nullptr;
    TD_ASSIGN_OR_RETURN(outcomes, request.inplace() ? table.MapInPlace(operation, given)
                                                    : table.Map(operation, given));
    return absl::OkStatus();
  };
  uint64_t number = 0;
  if (request.inplace()) {
    TD_RETURN_IF_ERROR(CheckWritable(request.view()));
    TD_ASSIGN_OR_RETURN(number, context.store.Update(request.view().name(), Store::Change::kKeys,
                                                     ExpectedVersion(request), run));
  } else {
    TD_ASSIGN_OR_RETURN(Version version, Resolve(context, request.view(), Demand::Everything()));
    TD_RETURN_IF_ERROR(CheckVersion(ExpectedVersion(request), version.number));
    TD_RETURN_IF_ERROR(run(version.content));
    number = version.number;
  }
  v1::SplitKeysResponse response;
  response.set_version(number);
  for (const Table& outcome : outcomes) {
    TD_ASSIGN_OR_RETURN(*response.add_parts(), AddResult(context, outcome, number));
  }
  return response;
}

// FlattenKeys and UnflattenKeys, given the two forms of the TensorDict method.
template <typename Response, typename Request, typename Copying, typename InPlace>
absl::StatusOr<Response> Rename(const Context& context, const Request& request, Copying copying,
                                InPlace in_place) {
  const auto rename = [&](TensorDict td, const TensorDict&) -> TensorDicts {
    if (request.inplace()) return Changed((td.*in_place)(SeparatorOf(request)), td);
    TD_ASSIGN_OR_RETURN(td, (td.*copying)(SeparatorOf(request)));
    return std::vector{td};
  };
  TD_ASSIGN_OR_RETURN(const v1::SplitKeysResponse renamed,
                      Reorganise(context, request, 0, nullptr, rename));
  Response response;
  response.set_version(renamed.version());
  if (!request.inplace()) *response.mutable_result() = renamed.parts(0);
  return response;
}

absl::StatusOr<Table> ResolveToKeep(const Context& context, const v1::View& view) {
  TD_ASSIGN_OR_RETURN(Version version, Resolve(context, view, Demand::Everything()));
  // A result may lie in the headroom that is kept for reads, which a lasting name must not fill.
  if (IsResult(view.name()))
    TD_RETURN_IF_ERROR(
        context.budget.CheckWithinWriteShare(version.content.device().value_or(context.device)));
  return std::move(version.content);
}

absl::StatusOr<TensorDict> Edited(TensorDict td, const v1::EditKeysRequest& request) {
  switch (request.edit_case()) {
    case v1::EditKeysRequest::kSelect:
      return td.Select(FromProto(request.select().keys()),
                       {.strict = !request.select().allow_missing()});
    case v1::EditKeysRequest::kExclude:
      return td.Exclude(FromProto(request.exclude().keys()));
    case v1::EditKeysRequest::kRename:
      TD_RETURN_IF_ERROR(td.RenameKey(FromProto(request.rename().old_key()),
                                      FromProto(request.rename().new_key()),
                                      {.safe = request.rename().safe()}));
      return td;
    case v1::EditKeysRequest::EDIT_NOT_SET:
      break;
  }
  return Malformed("the edit is empty or unknown");
}

}  // namespace

absl::StatusOr<Value> ReadSource(const Context& context, const v1::View& view, c10::Device device) {
  const auto read = [&]() -> absl::StatusOr<Value> {
    TD_ASSIGN_OR_RETURN(const Table content, ResolveToKeep(context, view));
    TD_ASSIGN_OR_RETURN(const TensorDict td, content.Join(Demand::Everything()));
    // It is limited and charged as an upload is. Shared nodes would let a name that is set into
    // itself double with each call, at no cost until it is sent or saved.
    TD_RETURN_IF_ERROR(
        CheckLimit(&Limits::max_entries, CountEntries(td), "entries, with those of every member,"));
    TD_RETURN_IF_ERROR(CheckMetadataRoom(static_cast<double>(NonTensorBytes(td))));
    return WithOwnNodes(td).To(device);
  };
  return WithContext(read(), "reading " + Quote(view.name()));
}

absl::StatusOr<Upload<v1::PutResponse>> Put(const Context& context, const v1::PutRequest& request) {
  if (!v1::Placement_IsValid(request.placement())) {
    return Malformed("unknown placement ", static_cast<int>(request.placement()));
  }
  Store::PutOptions options = PutOptionsOf(request);
  TD_ASSIGN_OR_RETURN(options.metadata, MetadataOf(request.metadata()));
  TD_RETURN_IF_ERROR(context.store.CheckPut(request.name(), options));
  const c10::Device device =
      request.placement() == v1::PLACEMENT_HOST ? c10::Device(c10::kCPU) : context.device;
  TD_ASSIGN_OR_RETURN(Value source, SourceOf(context, request, device));
  return Upload<v1::PutResponse>{
      device,
      [&context, name = request.name(),
       options](const Value& value) -> absl::StatusOr<v1::PutResponse> {
        TD_ASSIGN_OR_RETURN(TensorDict td, AsTensorDict(value));
        return WithVersion<v1::PutResponse>(context.store.Put(name, Table(std::move(td)), options));
      },
      std::move(source)};
}

absl::StatusOr<v1::SaveAsResponse> SaveAs(const Context& context,
                                          const v1::SaveAsRequest& request) {
  TD_ASSIGN_OR_RETURN(const Table content, ResolveToKeep(context, request.view()));
  Store::PutOptions options = PutOptionsOf(request);
  options.is_own_content =
      request.view().name() == request.name() && request.view().steps().empty();
  return WithVersion<v1::SaveAsResponse>(WithContext(
      context.store.Put(request.name(), content, options), "saving as " + Quote(request.name())));
}

absl::StatusOr<v1::DeleteResponse> Delete(const Context& context,
                                          const v1::DeleteRequest& request) {
  v1::DeleteResponse response;
  // No write comes between this and the removal, since a name's writes run in turn.
  if (const auto old = context.store.Read(request.name()); old.ok() && MarksWeights(old->metadata))
    response.set_weights_version(old->number);
  TD_RETURN_IF_ERROR(context.store.Delete(request.name(), ExpectedVersion(request)));
  return response;
}

absl::StatusOr<v1::SplitKeysResponse> SplitKeys(const Context& context,
                                                const v1::SplitKeysRequest& request) {
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_key_sets, request.key_sets_size(), "key sets"));
  std::vector<KeySet> sets;
  for (const v1::KeySet& message : request.key_sets()) {
    TD_ASSIGN_OR_RETURN(KeySet set, FromProto(message));
    sets.push_back(std::move(set));
  }
  const auto split = [&](bool strict, const v1::ValueChunk* default_value) {
    return Reorganise(context, request, request.key_sets_size(), default_value,
                      [&](const TensorDict& td, const TensorDict& operand) {
                        return td.SplitKeys(sets, {.strict = strict,
                                                   .default_value = Unwrap(operand),
                                                   .reproduce_struct = request.reproduce_struct()});
                      });
  };
  if (!request.has_default_value()) return split(!request.allow_missing(), nullptr);
  auto outcome = split(!request.allow_missing(), &request.default_value());
  if (ReasonOf(outcome.status()) != Reason::kIncompatible) return outcome;
  // A default that has other rows than the table is no fault if no key is missing.
  auto without_default = split(/*strict=*/true, nullptr);
  return without_default.ok() ? without_default : outcome;
}

absl::StatusOr<v1::UnflattenKeysResponse> UnflattenKeys(const Context& context,
                                                        const v1::UnflattenKeysRequest& request) {
  return Rename<v1::UnflattenKeysResponse>(context, request, &TensorDict::UnflattenKeys,
                                           &TensorDict::UnflattenKeysInPlace);
}

absl::StatusOr<v1::FlattenKeysResponse> FlattenKeys(const Context& context,
                                                    const v1::FlattenKeysRequest& request) {
  return Rename<v1::FlattenKeysResponse>(context, request, &TensorDict::FlattenKeys,
                                         &TensorDict::FlattenKeysInPlace);
}

absl::StatusOr<Upload<v1::SetResponse>> Set(const Context& context, const v1::SetRequest& request) {
  return Updating<v1::SetResponse>(
      context, request, Store::Change::kKeys,
      [key = FromProto(request.key())](Table& table, const Value& value,
                                       v1::SetResponse&) -> absl::Status {
        TD_ASSIGN_OR_RETURN(const Table operand,
                            WithContext(AsOperand(value, table), absl::StrCat("key ", key)));
        const auto set = [&](TensorDict td, const TensorDict& part) {
          return Changed(td.Set(key, Unwrap(part)), td);
        };
        return table.MapInPlace(set, &operand).status();
      });
}

absl::StatusOr<Upload<v1::UpdateResponse>> Update(const Context& context,
                                                  const v1::UpdateRequest& request) {
  return Updating<v1::UpdateResponse>(
      context, request, Store::Change::kKeys,
      [](Table& table, const Value& value, v1::UpdateResponse&) -> absl::Status {
        TD_RETURN_IF_ERROR(AsTensorDict(value).status());
        TD_ASSIGN_OR_RETURN(const Table operand, AsOperand(value, table));
        const auto update = [](TensorDict td, const TensorDict& part) {
          return Changed(td.Update(Unwrap(part).get<TensorDict>()), td);
        };
        return table.MapInPlace(update, &operand).status();
      });
}

absl::StatusOr<v1::DeleteKeyResponse> DeleteKey(const Context& context,
                                                const v1::DeleteKeyRequest& request) {
  const NestedKey key = FromProto(request.key());
  const auto erase = [&](TensorDict td, const TensorDict&) { return Changed(td.Delete(key), td); };
  return WithVersion<v1::DeleteKeyResponse>(
      context.store.Update(request.name(), Store::Change::kKeys, ExpectedVersion(request),
                           [&](Table& table) { return table.MapInPlace(erase).status(); }));
}

absl::StatusOr<v1::EditKeysResponse> EditKeys(const Context& context,
                                              const v1::EditKeysRequest& request) {
  const auto edit = [&](TensorDict td, const TensorDict&) -> TensorDicts {
    TD_ASSIGN_OR_RETURN(td, Edited(std::move(td), request));
    return std::vector{td};
  };
  return WithVersion<v1::EditKeysResponse>(
      context.store.Update(request.name(), Store::Change::kKeys, ExpectedVersion(request),
                           [&](Table& table) { return table.MapInPlace(edit).status(); }));
}

absl::StatusOr<v1::WriteBackResponse> WriteBack(const Context& context,
                                                const v1::WriteBackRequest& request) {
  TD_ASSIGN_OR_RETURN(const Version edited, context.store.Read(request.result_name()));
  if (edited.number == request.source_version())
    return WithVersion<v1::WriteBackResponse>(edited.number);
  TD_RETURN_IF_ERROR(CheckWritable(request.source()));
  const auto write_back = [&](const TensorDict& td, const TensorDict& part) -> TensorDicts {
    TD_ASSIGN_OR_RETURN(const TensorDict written,
                        (request.flattened() ? WriteBackFlattened : WriteBackUnflattened)(
                            td, part, SeparatorOf(request)));
    return std::vector{written};
  };
  return WithVersion<v1::WriteBackResponse>(context.store.Update(
      request.source().name(), Store::Change::kWriteBack, request.source_version(),
      [&](Table& table) {
        if (table.rows() == edited.content.rows())
          return table.MapInPlace(write_back, &edited.content).status();
        return Error(Reason::kIncompatible, "cannot write back a change in the number of rows");
      }));
}

absl::StatusOr<v1::WriteBackResponse> WriteBackNothing(const Context& context,
                                                       const v1::WriteBackRequest& request) {
  TD_ASSIGN_OR_RETURN(const Version edited, context.store.Read(request.result_name()));
  if (edited.number != request.source_version()) return ReadOnlyTokenError();
  return WithVersion<v1::WriteBackResponse>(edited.number);
}

absl::StatusOr<v1::SetLockResponse> SetLock(const Context& context,
                                            const v1::SetLockRequest& request) {
  TD_ASSIGN_OR_RETURN(const bool was_locked,
                      context.store.SetLocked(request.name(), request.locked()));
  v1::SetLockResponse response;
  response.set_was_locked(was_locked);
  return response;
}

absl::StatusOr<Deferred<v1::CheckpointResponse>> Checkpoint(
    const Context& context, const v1::CheckpointRequest& /*request*/) {
  using Reply = Deferred<v1::CheckpointResponse>;
  return Reply{[&context](Reply::Done done) {
    context.checkpointer.Request(
        [done = std::move(done)](const Checkpointer::Outcome& saved) mutable {
          if (!saved.ok()) return std::move(done)(saved.status());
          v1::CheckpointResponse response;
          response.set_name_count(saved->name_count);
          response.set_written_bytes(saved->written_bytes);
          std::move(done)(response);
        });
  }};
}

}  // namespace tdserve::handlers
