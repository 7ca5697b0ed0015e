#pragma once

#include <memory>
#include <string_view>
#include <tuple>

#include <absl/functional/any_invocable.h>

#include "core/base/names.h"
#include "core/memory/memory.h"
#include "server/durability/checkpointer.h"
#include "server/monitoring/metrics.h"
#include "server/monitoring/monitor.h"
#include "server/runtime/lane_tickets.h"
#include "server/runtime/outcomes.h"
#include "server/store/store.h"
#include "tdserve/v1/admin.pb.h"
#include "tdserve/v1/queue.pb.h"
#include "tdserve/v1/replay.pb.h"
#include "tdserve/v1/service.pb.h"

namespace tdserve {

template <typename Response>
struct Producer {
  // Fills an empty message of a streamed reply, and says whether more follow.
  absl::AnyInvocable<absl::StatusOr<bool>(Response&)> next;
  // If set, gives up the pinned buffers until then.
  absl::AnyInvocable<void()> pause;
};

// What to do with the value that follows a first message.
template <typename Response>
struct Upload {
  c10::Device device;
  absl::AnyInvocable<absl::StatusOr<Response>(Value) &&> commit;
  Value source;  // Unless it is none, the value itself, which the request found on this server.
};

// What a call waits for, and what it then does.
template <typename Response>
struct Awaited {
  Store::Condition condition;
  std::string goal;  // The condition in words.
  // Gives nothing if the state has passed and the call must wait again.
  absl::AnyInvocable<absl::StatusOr<std::optional<Response>>(const Version&)> attempt;
  std::string also_writes;  // The second name that an attempt writes, if any.
};

// A call that may have to wait for its name to change. All of it runs in the name's turn.
template <typename Response>
struct Blocking {
  using Commit = absl::AnyInvocable<absl::StatusOr<Response>() &&>;

  // Gives an empty Commit if the call must wait. It is then called again after each change.
  absl::AnyInvocable<absl::StatusOr<Commit>()> prepare;
  absl::AnyInvocable<std::string()> describe_shortfall;  // Why `prepare` has just given none.
  absl::Duration timeout = absl::InfiniteDuration();
};

// Work that another thread finishes.
template <typename Response>
struct Deferred {
  using Done = absl::AnyInvocable<void(absl::StatusOr<Response>) &&>;

  absl::AnyInvocable<void(Done) &&> start;
};

// What each call does, without the transport: decode, call the store, encode. There is one function
// for each method of the protocol, under its name, and its return type picks the reactor. They are
// thread-safe, may block, and may throw what libtorch throws.
namespace handlers {

// What they work on. It outlives every call.
struct Context {
  Store& store;
  const MemoryBudget& budget;
  c10::Device device;
  const Monitor& monitor;
  Checkpointer& checkpointer;
  LaneTickets& tickets;
  Outcomes& outcomes;
  const Metrics& metrics;
  // Tells this run of the server from others. It starts with the Checkpointer's lineage.
  std::string instance_id = RandomId();
};

// In read_handlers.cc.
absl::StatusOr<v1::ListResponse> List(const Context& context, const v1::ListRequest& request);
absl::StatusOr<v1::StatResponse> Stat(const Context& context, const v1::StatRequest& request);
absl::StatusOr<Producer<v1::DescribeResponse>> Describe(const Context& context,
                                                        const v1::DescribeRequest& request);
absl::StatusOr<Producer<v1::KeysResponse>> Keys(const Context& context,
                                                const v1::KeysRequest& request);
absl::StatusOr<v1::ContainsKeyResponse> ContainsKey(const Context& context,
                                                    const v1::ContainsKeyRequest& request);
absl::StatusOr<Producer<v1::GetResponse>> Get(const Context& context,
                                              const v1::GetRequest& request);
absl::StatusOr<Producer<v1::FetchResponse>> Fetch(const Context& context,
                                                  const v1::FetchRequest& request);
absl::StatusOr<Producer<v1::GroupByResponse>> GroupBy(const Context& context,
                                                      const v1::GroupByRequest& request);
absl::StatusOr<v1::SnapshotResponse> Snapshot(const Context& context,
                                              const v1::SnapshotRequest& request);
absl::StatusOr<v1::RenewResponse> Renew(const Context& context, const v1::RenewRequest& request);
absl::StatusOr<v1::ReleaseResponse> Release(const Context& context,
                                            const v1::ReleaseRequest& request);
absl::StatusOr<v1::GetStatusResponse> GetStatus(const Context& context,
                                                const v1::GetStatusRequest& request);
absl::StatusOr<v1::OpenLaneResponse> OpenLane(const Context& context,
                                              const v1::OpenLaneRequest& request);
// For a caller that may not write.
absl::StatusOr<v1::OpenLaneResponse> OpenLaneToRead(const Context& context,
                                                    const v1::OpenLaneRequest& request);

// In write_handlers.cc.
absl::StatusOr<Upload<v1::PutResponse>> Put(const Context& context, const v1::PutRequest& request);
absl::StatusOr<v1::SaveAsResponse> SaveAs(const Context& context, const v1::SaveAsRequest& request);
absl::StatusOr<v1::DeleteResponse> Delete(const Context& context, const v1::DeleteRequest& request);
absl::StatusOr<v1::SplitKeysResponse> SplitKeys(const Context& context,
                                                const v1::SplitKeysRequest& request);
absl::StatusOr<v1::UnflattenKeysResponse> UnflattenKeys(const Context& context,
                                                        const v1::UnflattenKeysRequest& request);
absl::StatusOr<v1::FlattenKeysResponse> FlattenKeys(const Context& context,
                                                    const v1::FlattenKeysRequest& request);
absl::StatusOr<Upload<v1::SetResponse>> Set(const Context& context, const v1::SetRequest& request);
absl::StatusOr<Upload<v1::UpdateResponse>> Update(const Context& context,
                                                  const v1::UpdateRequest& request);
absl::StatusOr<v1::DeleteKeyResponse> DeleteKey(const Context& context,
                                                const v1::DeleteKeyRequest& request);
absl::StatusOr<v1::EditKeysResponse> EditKeys(const Context& context,
                                              const v1::EditKeysRequest& request);
absl::StatusOr<v1::WriteBackResponse> WriteBack(const Context& context,
                                                const v1::WriteBackRequest& request);
// For a caller that may not write: it succeeds if there is nothing to write back.
absl::StatusOr<v1::WriteBackResponse> WriteBackNothing(const Context& context,
                                                       const v1::WriteBackRequest& request);
absl::StatusOr<v1::SetLockResponse> SetLock(const Context& context,
                                            const v1::SetLockRequest& request);
absl::StatusOr<Deferred<v1::CheckpointResponse>> Checkpoint(const Context& context,
                                                            const v1::CheckpointRequest& request);

// In retry_handlers.cc.
absl::StatusOr<Deferred<v1::AbandonResponse>> Abandon(const Context& context,
                                                      const v1::AbandonRequest& request);
// The limit of a request id, and of the header that names a caller.
inline constexpr size_t kMaxIdBytes = 64;
absl::StatusOr<Outcomes::Caller> ParseCaller(std::string_view header);
// kUnknownOutcome unless this server knows all that the instance has applied. An empty one passes.
absl::Status CheckKnowsWritesOf(const Context& context, std::string_view instance_id);

// In row_handlers.cc. What Wait and Take return refers to their request.
absl::StatusOr<Upload<v1::AppendResponse>> Append(const Context& context,
                                                  const v1::AppendRequest& request);
absl::StatusOr<Awaited<v1::WaitResponse>> Wait(const Context& context,
                                               const v1::WaitRequest& request);
absl::StatusOr<Producer<v1::SampleResponse>> Sample(const Context& context,
                                                    const v1::SampleRequest& request);
absl::StatusOr<Awaited<v1::TakeResponse>> Take(const Context& context,
                                               const v1::TakeRequest& request);
absl::StatusOr<Upload<v1::SetRowsResponse>> SetRows(const Context& context,
                                                    const v1::SetRowsRequest& request);
absl::StatusOr<Upload<v1::UpdateRowsResponse>> UpdateRows(const Context& context,
                                                          const v1::UpdateRowsRequest& request);

// In queue_handlers.cc.
absl::StatusOr<v1::OpenQueueResponse> OpenQueue(const Context& context,
                                                const v1::OpenQueueRequest& request);
absl::StatusOr<v1::CountQueueResponse> CountQueue(const Context& context,
                                                  const v1::CountQueueRequest& request);
absl::StatusOr<Upload<Blocking<v1::AppendToQueueResponse>>> AppendToQueue(
    const Context& context, const v1::AppendToQueueRequest& request);
absl::StatusOr<Upload<Blocking<v1::UpdateQueueResponse>>> UpdateQueue(
    const Context& context, const v1::UpdateQueueRequest& request);
absl::StatusOr<v1::ReadQueueResponse> ReadQueue(const Context& context,
                                                const v1::ReadQueueRequest& request);
absl::StatusOr<v1::DeleteFromQueueResponse> DeleteFromQueue(
    const Context& context, const v1::DeleteFromQueueRequest& request);
absl::StatusOr<v1::RetryFailedResponse> RetryFailed(const Context& context,
                                                    const v1::RetryFailedRequest& request);
absl::StatusOr<v1::FinishQueueResponse> FinishQueue(const Context& context,
                                                    const v1::FinishQueueRequest& request);

// In work_handlers.cc.
absl::StatusOr<Blocking<v1::TakeWorkResponse>> TakeWork(const Context& context,
                                                        const v1::TakeWorkRequest& request);
absl::StatusOr<Upload<v1::AckWorkResponse>> AckWork(const Context& context,
                                                    const v1::AckWorkRequest& request);
absl::StatusOr<v1::EndWorkResponse> EndWork(const Context& context,
                                            const v1::EndWorkRequest& request);

// In replay_handlers.cc. What SampleReplay returns refers to its request.
absl::StatusOr<v1::OpenReplayResponse> OpenReplay(const Context& context,
                                                  const v1::OpenReplayRequest& request);
absl::StatusOr<v1::CountReplayResponse> CountReplay(const Context& context,
                                                    const v1::CountReplayRequest& request);
absl::StatusOr<Upload<Blocking<v1::AppendToReplayResponse>>> AppendToReplay(
    const Context& context, const v1::AppendToReplayRequest& request);
absl::StatusOr<Blocking<Producer<v1::SampleReplayResponse>>> SampleReplay(
    const Context& context, const v1::SampleReplayRequest& request);
absl::StatusOr<v1::UpdatePrioritiesResponse> UpdatePriorities(
    const Context& context, const v1::UpdatePrioritiesRequest& request);
absl::StatusOr<v1::ClearReplayResponse> ClearReplay(const Context& context,
                                                    const v1::ClearReplayRequest& request);

// In admin_handlers.cc.
absl::StatusOr<v1::GetActivityResponse> GetActivity(const Context& context,
                                                    const v1::GetActivityRequest& request);
absl::StatusOr<Producer<v1::ExportResponse>> Export(const Context& context,
                                                    const v1::ExportRequest& request);
absl::StatusOr<Upload<v1::ImportResponse>> Import(const Context& context,
                                                  const v1::ImportRequest& request);
absl::StatusOr<v1::DeleteExportedResponse> DeleteExported(const Context& context,
                                                          const v1::DeleteExportedRequest& request);

// No call, but what the server does in the name's turn after LiveQueue::AskToTend.
void TendQueue(const Context& context, const std::string& name);

// All of them, for the service to bind and the fuzzer to call. The build takes the names from
// the protocol, so a method without a handler does not compile.
inline constexpr std::tuple kAll{
#include <handler_list.inc>
};

}  // namespace handlers

template <typename Request, typename Result>
using Handler = absl::StatusOr<Result> (*)(const handlers::Context&, const Request&);

// Two methods mean less to a caller who may only read. It may leave a `with` block of
// unflatten_keys as long as it has changed nothing there, and its lanes have its rights.
template <typename Request, typename Result>
Handler<Request, Result> ForCaller(Handler<Request, Result> handler,
                                   absl::FunctionRef<bool()> may_write) {
  if constexpr (std::is_same_v<Request, v1::WriteBackRequest>) {
    if (!may_write()) return &handlers::WriteBackNothing;
  } else if constexpr (std::is_same_v<Request, v1::OpenLaneRequest>) {
    if (!may_write()) return &handlers::OpenLaneToRead;
  }
  return handler;
}

}  // namespace tdserve
