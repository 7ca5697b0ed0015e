#include "server/monitoring/monitor.h"

#include <algorithm>

#include "core/base/text.h"
#include "core/device/device.h"

namespace tdserve {
namespace {

constexpr int kLargestNames = 10;
constexpr int kMaxNamesCounted = 1000;

using Storages = absl::flat_hash_set<const c10::StorageImpl*>;

// Calls `visit` with the storages of its tensors, and returns the bytes of its other values.
int64_t VisitQueue(const Queue& queue, absl::FunctionRef<void(const c10::Storage&)> visit) {
  int64_t non_tensor_bytes = 0;
  for (const RowStore::Column& column : queue.store().columns()) {
    if (!IsTensor(column.model.kind())) {
      non_tensor_bytes += column.held_bytes;
      continue;
    }
    for (const auto& [number, chunk] : column.chunks) visit(DataOf(chunk->cells.rows).storage());
  }
  return non_tensor_bytes;
}

}  // namespace

v1::GetStatusResponse Monitor::Report() const {
  v1::GetStatusResponse report;
  report.set_server_version(TDSERVE_VERSION);
  const auto add_memory = [&](c10::Device device) {
    v1::GetStatusResponse::Memory& memory = *report.add_memory();
    memory.set_device(device.str());
    memory.set_used_bytes(budget_.used_bytes(device));
    memory.set_max_bytes(budget_.max_bytes(device));
  };
  add_memory(device_);
  if (!device_.is_cpu()) add_memory(c10::kCPU);
  report.set_reserved_bytes(UsageOf(device_).reserved_bytes);
  report.set_metadata_bytes(budget_.used_metadata_bytes());
  report.set_max_metadata_bytes(budget_.max_metadata_bytes());

  const Store::Counts counts = store_.Count();
  report.set_name_count(counts.names);
  report.set_result_count(counts.results);
  report.set_waiter_count(counts.waiters);
  report.set_upload_count(quotas_.uploads.used());
  report.set_download_count(quotas_.downloads.used());

  if (const std::optional<Checkpointer::State> state = checkpointer_.state()) {
    report.set_checkpoint_age_ms(absl::ToInt64Milliseconds(store_.Now() - state->as_of));
    report.set_checkpoint_error(Escape(state->outcome.message()));
  }
  report.set_durability(checkpointer_.durability());
  if (const std::optional<WriteLog::State> log = LogState()) {
    report.set_log_bytes(log->bytes);
    report.set_log_error(Escape(log->refusal.message()));
  }
  return report;
}

std::optional<WriteLog::State> Monitor::LogState() const {
  Journal* journal = checkpointer_.journal();
  return journal != nullptr ? std::optional(journal->log.state()) : std::nullopt;
}

std::vector<std::pair<std::string, QueueCounts>> Monitor::CountQueues() const {
  std::vector<std::pair<std::string, QueueCounts>> counts;
  const NamedVersions queues = store_.ListQueues();
  for (const auto& [name, version] : queues | std::views::take(kMaxNamesCounted))
    counts.emplace_back(name, version.queue->Count(/*explains=*/false));
  return counts;
}

std::vector<std::pair<std::string, ReplayCounts>> Monitor::CountReplays() const {
  std::vector<std::pair<std::string, ReplayCounts>> counts;
  const NamedVersions replays = store_.ListReplays();
  for (const auto& [name, version] : replays | std::views::take(kMaxNamesCounted))
    counts.emplace_back(name, version.replay->Count());
  return counts;
}

void Monitor::AddHolders(v1::GetStatusResponse& report) const {
  const auto memory_of = [&](const c10::Storage& storage) {
    return report.mutable_memory(storage.device().is_cpu() ? report.memory_size() - 1 : 0);
  };
  const NamedVersions names = store_.List("", SIZE_MAX);
  const std::vector<Table> results = store_.Results();
  Storages counted;
  std::vector<std::pair<int64_t, std::string_view>> holders;
  for (const auto& [name, version] : names) {
    Storages own;
    int64_t held = version.content.NonTensorBytes();
    const auto count = [&](const c10::Storage& storage) {
      const auto bytes = static_cast<int64_t>(storage.nbytes());
      if (own.insert(storage.unsafeGetStorageImpl()).second) held += bytes;
      if (counted.insert(storage.unsafeGetStorageImpl()).second)
        memory_of(storage)->set_name_bytes(memory_of(storage)->name_bytes() + bytes);
    };
    version.content.VisitStorages(count);
    if (version.queue != nullptr)
      held += version.queue->Read([&](const Queue& queue) { return VisitQueue(queue, count); });
    holders.emplace_back(-held, name);
  }
  for (const Table& result : results) {
    result.VisitStorages([&](const c10::Storage& storage) {
      if (!counted.insert(storage.unsafeGetStorageImpl()).second) return;
      memory_of(storage)->set_result_bytes(memory_of(storage)->result_bytes() +
                                           static_cast<int64_t>(storage.nbytes()));
    });
  }
  std::ranges::sort(holders);
  for (const auto& [negated_bytes, name] : holders | std::views::take(kLargestNames)) {
    v1::GetStatusResponse::Holder& holder = *report.add_largest_names();
    holder.set_name(name);
    holder.set_held_bytes(-negated_bytes);
  }
}

}  // namespace tdserve
