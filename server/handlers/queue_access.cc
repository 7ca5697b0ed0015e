#include "server/handlers/queue_access.h"

namespace tdserve::handlers {

absl::StatusOr<OpenedQueue> OpenedQueue::Open(const Context& context, std::string name) {
  TD_ASSIGN_OR_RETURN(Version version, context.store.ReadQueue(name));
  return OpenedQueue(context.store, std::move(name), std::move(version.queue));
}

absl::StatusOr<uint64_t> OpenedQueue::VersionNumber() const {
  const auto version = store_->ReadQueue(name_);
  if (version.ok() && version->queue == queue_) return version->number;
  return Error(Reason::kNameNotFound, "it has been deleted");
}

uint64_t OpenedQueue::Commit(absl::FunctionRef<void(Queue&)> change) const {
  queue_->Change(change);
  const uint64_t version = store_->NoteQueueChange(name_);
  Compact();
  return version;
}

// The change has been applied, so a lack of memory for this is nobody's failure.
void OpenedQueue::Compact() const {
  bool has_copied = true;
  const auto step = [&]() -> absl::Status {
    TD_ASSIGN_OR_RETURN(const std::vector<ColumnWrite> writes, queue_->Read([](const Queue& queue) {
      return queue.store().PrepareCompaction();
    }));
    has_copied = !writes.empty();
    if (has_copied) queue_->Change([&](Queue& queue) { queue.Compact(writes); });
    return absl::OkStatus();
  };
  while (has_copied && CatchErrors(step).ok()) {
  }
}

void OpenedQueue::EndExpiredLeases() const {
  const absl::Time now = Now();
  if (!queue_->Read([&](const Queue& queue) { return queue.HasExpiredLease(now); })) return;
  queue_->Change([&](Queue& queue) { queue.EndExpiredLeases(now); });
  store_->NoteQueueChange(name_);
}

absl::StatusOr<Incoming> IncomingOf(const OpenedQueue& queue, const Value& value,
                                    std::optional<int64_t> row_count,
                                    const InferredKeys& inferred) {
  TD_ASSIGN_OR_RETURN(TensorDict td, AsTensorDict(value));
  if (!row_count) TD_RETURN_IF_ERROR(Table(td).CheckHasRows("append"));
  TD_ASSIGN_OR_RETURN(td, queue->Read([&](const Queue& own) {
    return inferred.NarrowFloats(td, [&](const NestedKey& key) {
      const std::optional<size_t> number = own.store().NumberOf(key);
      return number ? &own.store().columns()[*number].model : nullptr;
    });
  }));
  return Incoming::From(td, row_count.value_or(RowCount(td)), inferred);
}

void TendQueue(const Context& context, const std::string& name) {
  const absl::StatusOr<OpenedQueue> queue = OpenedQueue::Open(context, name);
  if (!queue.ok()) return;
  (*queue)->NoteTended();
  queue->EndExpiredLeases();
  queue->WakeWaiters();
}

}  // namespace tdserve::handlers
