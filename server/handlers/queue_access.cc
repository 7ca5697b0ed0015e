#include "server/handlers/queue_access.h"

namespace tdserve::handlers {

absl::StatusOr<OpenedQueue> OpenedQueue::Open(const Context& context, std::string name) {
  TD_ASSIGN_OR_RETURN(Version version, context.store.ReadQueue(name));
  return OpenedQueue(context, std::move(name), std::move(version.queue));
}

absl::StatusOr<uint64_t> OpenedQueue::VersionNumber() const {
  const auto version = store_->ReadQueue(name_);
  if (version.ok() && version->queue == queue_) return version->number;
  return Error(Reason::kNameNotFound, "it has been deleted");
}

absl::StatusOr<uint64_t> OpenedQueue::Commit(absl::FunctionRef<void(Queue&)> change,
                                             std::string_view lease) const {
  std::optional<Queue::Held> held;
  if (!lease.empty() && journal_ != nullptr)
    held = queue_->Read([&](const Queue& queue) { return queue.HeldBy(lease); });
  TD_ASSIGN_OR_RETURN(const uint64_t version, store_->RecordQueueChange(name_, std::move(held)));
  queue_->Change(change);
  store_->NoteQueueChange(name_, version);
  Compact();
  return version;
}

void OpenedQueue::CommitUnlogged(absl::FunctionRef<void(Queue&)> change) const {
  queue_->Change(change);
  store_->NoteQueueChange(name_);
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
  // Only for a change, or a waiting take would be tried for ever while the log refuses the rest.
  if (queue_->Change([&](Queue& queue) { return queue.EndExpiredReservations(now); }))
    store_->NoteQueueChange(name_);
  // Each counts as a delivery, and may set rows aside. So it is logged as if its taker had let go.
  for (const std::string& lease :
       queue_->Read([&](const Queue& queue) { return queue.ListExpired(now); })) {
    v1::EndWorkRequest request;
    request.set_name(name_);
    request.set_lease(lease);
    request.set_ending(v1::EndWorkRequest::ENDING_RELEASE);
    const LoggedCall::Call call{.method = "EndWork", .request = request.SerializeAsString()};
    std::optional<LoggedCall> logged;
    if (journal_ != nullptr) logged.emplace(*journal_, call);
    if (!Commit([&](Queue& queue) { queue.EndLease(lease, Queue::Ending::kRelease); }, lease).ok())
      return;
  }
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
