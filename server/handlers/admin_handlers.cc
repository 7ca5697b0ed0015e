#include <algorithm>
#include <utility>

#include "core/base/limits.h"
#include "proto/codec/convert_queue.h"
#include "proto/codec/convert_replay.h"
#include "server/durability/name_properties.h"
#include "server/handlers/messages.h"

namespace tdserve::handlers {
namespace {

constexpr size_t kFullestReported = 32;
// A server's later versions, and its row ids after a crash, lie above those that it has imported,
// so these must leave room. Versions start from the clock, in microseconds.
constexpr absl::Duration kMaxVersionAhead = absl::Hours(100 * 366 * 24);
constexpr int64_t kMaxImportedRowId = int64_t{1} << 54;

template <typename Counts>
std::vector<std::pair<std::string, Counts>> Fullest(
    std::vector<std::pair<std::string, Counts>> all) {
  std::ranges::stable_sort(all, std::greater(), [](const auto& one) { return one.second.rows; });
  all.resize(std::min(all.size(), kFullestReported));
  return all;
}

absl::StatusOr<Disassembled> ExportQueue(const LiveQueue& queue, v1::ExportedName& exported) {
  TD_ASSIGN_OR_RETURN(const SavedQueue saved, queue.Save());
  *exported.mutable_queue() = ToProto(saved.settings);
  exported.set_finished(saved.is_finished);
  std::vector<const SavedQueue::LiveChunk*> chunks;
  chunks.reserve(saved.chunks.size());
  for (const SavedQueue::LiveChunk& chunk : saved.chunks) chunks.push_back(&chunk);
  Pieces pieces;
  TD_ASSIGN_OR_RETURN(const TensorDict cells, Queue::Pack(chunks, &pieces));
  return Disassemble(Value(Value::List{cells, saved.state}), pieces);
}

absl::StatusOr<Disassembled> ExportTable(const Context& context, const Store::Exported& name,
                                         v1::ExportedName& exported) {
  const Table& table = name.version.content;
  *exported.mutable_properties() = PropertiesOf(name.version);
  exported.set_on_host(!context.device.is_cpu() && table.device() == c10::Device(c10::kCPU));
  Pieces pieces;
  TD_ASSIGN_OR_RETURN(const TensorDict td, table.Join(Demand::Everything(), &pieces));
  Value::List parts = {td};
  if (name.version.replay != nullptr) {
    *exported.mutable_replay() = ToProto(name.version.replay->settings());
    parts.emplace_back(name.replay_state);
  }
  // Only a name that is whole can have tied tensors, and only one that is not has pieces.
  return table.is_whole() ? DisassembleTied(Value(parts)) : Disassemble(Value(parts), pieces);
}

// The content and, for a queue or a replay buffer, the state.
absl::StatusOr<std::vector<TensorDict>> PartsOf(const v1::ExportedName& exported,
                                                const Value& value) {
  const size_t count = exported.settings_case() == v1::ExportedName::SETTINGS_NOT_SET ? 1 : 2;
  const auto* list = value.get_if<Value::List>();
  if (list == nullptr || list->size() != count)
    return Malformed("the value must be a list of ", count, " tensordicts");
  std::vector<TensorDict> parts;
  for (const Value& part : *list) {
    TD_ASSIGN_OR_RETURN(parts.emplace_back(), AsTensorDict(part));
  }
  return parts;
}

absl::Status ImportQueue(const Context& context, const v1::ExportedName& exported,
                         absl::Span<const TensorDict> parts, Version& version) {
  TD_RETURN_IF_ERROR(
      CheckLimit(&Limits::max_consumers, exported.queue().consumers().names_size(), "consumers"));
  TD_ASSIGN_OR_RETURN(Queue queue, Queue::Create(FromProto(exported.queue(), {}), context.device));
  TD_RETURN_IF_ERROR(queue.RestoreState(parts[1]));
  TD_RETURN_IF_ERROR(queue.Unpack(parts[0]).status());
  TD_RETURN_IF_ERROR(queue.Resume(context.store.Now()));
  if (exported.finished()) queue.Finish();
  version.queue = std::make_shared<LiveQueue>(std::move(queue));
  return absl::OkStatus();
}

absl::Status ImportTable(const v1::ExportedName& exported, absl::Span<const TensorDict> parts,
                         Version& version) {
  Table& table = version.content = Table(parts[0]);
  TD_RETURN_IF_ERROR(SetIdsAndBound(exported.properties(), table));
  if (table.next_id() > kMaxImportedRowId) return Malformed("a row id is out of range");
  TD_ASSIGN_OR_RETURN(version.metadata, MetadataOf(exported.properties().metadata()));
  version.expires = ExpiryOf(exported.properties());
  version.locked = exported.locked();
  if (!exported.has_replay()) return absl::OkStatus();
  TD_ASSIGN_OR_RETURN(Replay replay, Replay::Create(FromProto(exported.replay(), {})));
  if (table.max_rows() != replay.settings().max_rows || version.expires != absl::InfiniteFuture())
    return Malformed("a replay buffer has the bound of its settings, and does not expire");
  TD_ASSIGN_OR_RETURN(const TensorDict state, parts[1].To(c10::kCPU));
  TD_RETURN_IF_ERROR(replay.Restore(state, table));
  version.replay = std::make_shared<LiveReplay>(std::move(replay));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::GetActivityResponse> GetActivity(const Context& context,
                                                    const v1::GetActivityRequest& /*request*/) {
  v1::GetActivityResponse response = context.metrics.Report();
  response.set_instance_id(context.instance_id);
  for (auto& [name, counts] : Fullest(context.monitor.CountQueues())) {
    v1::GetActivityResponse::Queue& queue = *response.add_queues();
    queue.set_name(name);
    counts.columns.clear();
    *queue.mutable_counts() = ToProto(counts);
  }
  for (const auto& [name, counts] : Fullest(context.monitor.CountReplays())) {
    v1::GetActivityResponse::Replay& replay = *response.add_replays();
    replay.set_name(name);
    *replay.mutable_counts() = ToProto(counts);
  }
  return response;
}

absl::StatusOr<Producer<v1::ExportResponse>> Export(const Context& context,
                                                    const v1::ExportRequest& request) {
  TD_ASSIGN_OR_RETURN(const Store::Exported name, context.store.Export(request.name()));
  v1::ExportResponse first;
  first.set_revision(name.revision);
  v1::ExportedName& exported = *first.mutable_exported();
  exported.set_version(name.version.number);
  exported.set_locked(name.version.locked);
  exported.set_durable(name.version.is_durable);
  TD_ASSIGN_OR_RETURN(Disassembled parts, name.version.queue != nullptr
                                              ? ExportQueue(*name.version.queue, exported)
                                              : ExportTable(context, name, exported));
  return StreamParts(std::move(first), std::move(parts));
}

absl::StatusOr<Upload<v1::ImportResponse>> Import(const Context& context,
                                                  const v1::ImportRequest& request) {
  const v1::ExportedName& exported = request.exported();
  if (request.has_source()) return Malformed("an import has no source");
  const int64_t max_version = absl::ToUnixMicros(context.store.Now() + kMaxVersionAhead);
  if (exported.version() == 0 || std::cmp_greater(exported.version(), max_version))
    return Malformed("the version ", exported.version(), " is out of range");
  TD_RETURN_IF_ERROR(context.store.CheckImport(request.name()));
  const auto commit = [&context, name = request.name(),
                       exported](const Value& value) -> absl::StatusOr<v1::ImportResponse> {
    TD_ASSIGN_OR_RETURN(const std::vector<TensorDict> parts, PartsOf(exported, value));
    Version version{.number = exported.version(), .is_durable = exported.durable()};
    TD_RETURN_IF_ERROR(exported.has_queue() ? ImportQueue(context, exported, parts, version)
                                            : ImportTable(exported, parts, version));
    TD_ASSIGN_OR_RETURN(const uint64_t revision, context.store.Import(name, std::move(version)));
    v1::ImportResponse response;
    response.set_revision(revision);
    return response;
  };
  const bool on_host = exported.on_host() && !exported.has_queue();
  return Upload<v1::ImportResponse>{on_host ? c10::Device(c10::kCPU) : context.device, commit};
}

absl::StatusOr<v1::DeleteExportedResponse> DeleteExported(
    const Context& context, const v1::DeleteExportedRequest& request) {
  // No write comes between this and the removal, since a name's writes run in turn.
  TD_ASSIGN_OR_RETURN(const uint64_t revision, context.store.ReadRevision(request.name()));
  if (request.has_expected_version() && revision != request.revision())
    return Error(Reason::kVersionConflict, "its lock, priorities or counts have changed");
  TD_RETURN_IF_ERROR(context.store.Delete(request.name(), ExpectedVersion(request)));
  return v1::DeleteExportedResponse();
}

}  // namespace tdserve::handlers
