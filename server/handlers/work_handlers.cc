// The calls that lease a queue's rows, and give them back.

#include "proto/codec/convert_queue.h"
#include "server/handlers/queue_access.h"

namespace tdserve::handlers {
namespace {

// One take, through all its attempts.
class Taking {
 public:
  using Commit = Blocking<v1::TakeWorkResponse>::Commit;

  Taking(OpenedQueue queue, Queue::Taker taker, absl::Duration lease, absl::Duration max_hold)
      : queue_(std::move(queue)), taker_(std::move(taker)), lease_(lease), max_hold_(max_hold) {}

  absl::StatusOr<Commit> Prepare() {
    TD_RETURN_IF_ERROR(queue_.CheckStillThere());
    queue_.EndExpiredLeases();
    TD_ASSIGN_OR_RETURN(const bool asks_for_more,
                        queue_->Change([&](Queue& own) { return own.Enrol(taker_); }));
    // Only once for each call. More shapes of take than indexes would go round for ever.
    if (asks_for_more && !waiting_) queue_.WakeWaiters();
    TD_ASSIGN_OR_RETURN(std::optional<Queue::Picked> picked, queue_->Read([&](const Queue& own) {
      return own.Pick(taker_, queue_.Now());
    }));
    if (!picked) {
      if (!waiting_) waiting_ = queue_->NoteWaitingTaker(taker_.consumer);
      if (!waiting_for_time_ && taker_.shape.has_group_timeout)
        waiting_for_time_ = queue_->NoteWaitingForTime();
      return Commit();
    }
    TD_RETURN_IF_ERROR(queue_.store().CheckRoomForResults(1));
    TD_ASSIGN_OR_RETURN(TensorDict rows, picked->gather.Run());
    return [this, rows = std::move(rows), picked = *std::move(picked)]() mutable {
      return Lease(std::move(rows), std::move(picked));
    };
  }

  // Just after an attempt.
  std::string DescribeShortfall() const {
    return queue_->Read([&](const Queue& own) { return own.DescribeShortfall(taker_); });
  }

 private:
  absl::StatusOr<v1::TakeWorkResponse> Lease(TensorDict rows, Queue::Picked picked) {
    TD_ASSIGN_OR_RETURN(const uint64_t version, queue_.VersionNumber());
    const Store::LeasedResult result =
        queue_.store().AddLeasedResult(Table(std::move(rows)), version, lease_);
    queue_.CommitUnlogged([&](Queue& own) {
      own.Lease(taker_, std::move(picked), {result.name, result.end, queue_.Now() + max_hold_});
    });
    v1::TakeWorkResponse response;
    response.mutable_result()->set_name(result.name);
    response.mutable_result()->set_version(version);
    response.mutable_result()->set_ttl_ms(absl::ToInt64Milliseconds(lease_));
    return response;
  }

  OpenedQueue queue_;
  Queue::Taker taker_;
  absl::Duration lease_;
  absl::Duration max_hold_;
  LiveQueue::Waiting waiting_;
  LiveQueue::Waiting waiting_for_time_;
};

absl::StatusOr<std::vector<RowId>> RowsOfLease(const OpenedQueue& queue, const std::string& lease) {
  return queue->Read([&](const Queue& own) { return own.RowsOfLease(lease, queue.Now()); });
}

}  // namespace

absl::StatusOr<Blocking<v1::TakeWorkResponse>> TakeWork(const Context& context,
                                                        const v1::TakeWorkRequest& request) {
  TD_ASSIGN_OR_RETURN(OpenedQueue queue, OpenedQueue::Open(context, request.name()));
  TD_ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutOf(request));
  TD_ASSIGN_OR_RETURN(WorkQuery query, FromProto(request));
  const absl::Duration lease =
      request.has_lease_ms() ? absl::Milliseconds(request.lease_ms()) : absl::Seconds(30);
  if (lease < absl::Milliseconds(100) || lease > absl::Hours(24))
    return Error(Reason::kInvalidValue, "lease must be from 100ms to a day, got ",
                 absl::FormatDuration(lease));
  const absl::Duration max_hold = request.has_max_hold_ms()
                                      ? absl::Milliseconds(request.max_hold_ms())
                                      : std::max(absl::Hours(1), lease);
  if (max_hold <= absl::ZeroDuration())
    return Error(Reason::kInvalidValue, "max_hold must be positive");
  const auto taking = std::make_shared<Taking>(
      std::move(queue), Queue::Taker{.count = request.count(), .query = std::move(query)}, lease,
      max_hold);
  return Blocking<v1::TakeWorkResponse>{[taking] { return taking->Prepare(); },
                                        [taking] { return taking->DescribeShortfall(); }, timeout};
}

absl::StatusOr<Upload<v1::AckWorkResponse>> AckWork(const Context& context,
                                                    const v1::AckWorkRequest& request) {
  TD_ASSIGN_OR_RETURN(const OpenedQueue queue, OpenedQueue::Open(context, request.name()));
  TD_RETURN_IF_ERROR(RowsOfLease(queue, request.lease()).status());
  TD_ASSIGN_OR_RETURN(Value source, SourceOf(context, request, context.device));
  auto commit = [queue, lease = request.lease(), inferred = InferredKeysOf(request)](
                    const Value& value) -> absl::StatusOr<v1::AckWorkResponse> {
    TD_RETURN_IF_ERROR(queue.CheckStillThere());
    TD_ASSIGN_OR_RETURN(const std::vector<RowId> ids, RowsOfLease(queue, lease));
    TD_ASSIGN_OR_RETURN(const Incoming incoming,
                        IncomingOf(queue, value, std::ssize(ids), inferred));
    TD_ASSIGN_OR_RETURN(const Queue::RowWrite write, queue->Read([&](const Queue& own) {
      return own.PrepareWrite(ids, incoming);
    }));
    const auto acknowledge = [&](Queue& own) {
      own.Write(write, queue.Now());
      own.EndLease(lease, Queue::Ending::kAcknowledge);
    };
    TD_RETURN_IF_ERROR(queue.Commit(acknowledge, lease).status());
    return v1::AckWorkResponse();
  };
  return Upload<v1::AckWorkResponse>{context.device, std::move(commit), std::move(source)};
}

absl::StatusOr<v1::EndWorkResponse> EndWork(const Context& context,
                                            const v1::EndWorkRequest& request) {
  static_assert(static_cast<int>(Queue::Ending::kUndelivered) + 1 ==
                v1::EndWorkRequest::Ending_MAX);
  if (request.ending() == v1::EndWorkRequest::ENDING_UNSPECIFIED ||
      !v1::EndWorkRequest::Ending_IsValid(request.ending()))
    return Malformed("unknown ending ", static_cast<int>(request.ending()));
  TD_ASSIGN_OR_RETURN(const OpenedQueue queue, OpenedQueue::Open(context, request.name()));
  TD_RETURN_IF_ERROR(RowsOfLease(queue, request.lease()).status());
  const auto end = [&](Queue& own) {
    own.EndLease(request.lease(), static_cast<Queue::Ending>(request.ending() - 1));
  };
  TD_RETURN_IF_ERROR(queue.Commit(end, request.lease()).status());
  return v1::EndWorkResponse();
}

}  // namespace tdserve::handlers
