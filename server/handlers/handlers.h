#pragma once

#include <memory>
#include <string_view>
#include <tuple>

#include <absl/functional/any_invocable.h>

#include "core/base/names.h"
#include "core/memory/memory.h"
#include "server/monitoring/monitor.h"
#include "server/store/store.h"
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
};

// What a call waits for, and what it then does.
template <typename Response>
struct Awaited {
  Store::Condition condition;
  std::string goal;  // The condition in words.
  // Gives nothing if the state has passed and the call must wait again.
  absl::AnyInvocable<absl::StatusOr<std::optional<Response>>(const Version&)> attempt;
};

// What each RPC does, without the transport: decode, call the store, encode. Thread-safe. Methods
// may block, and may throw what libtorch throws.
class Handlers {
 public:
  Handlers(Store& store, const MemoryBudget& budget, c10::Device device, const Monitor& monitor)
      : store_(store), budget_(budget), device_(device), monitor_(monitor) {}

  const std::string& instance_id() const { return instance_id_; }

  // In read_handlers.cc.
  absl::StatusOr<v1::ListResponse> List(const v1::ListRequest& request);
  absl::StatusOr<v1::StatResponse> Stat(const v1::StatRequest& request);
  absl::StatusOr<Producer<v1::DescribeResponse>> Describe(const v1::DescribeRequest& request);
  absl::StatusOr<Producer<v1::KeysResponse>> Keys(const v1::KeysRequest& request);
  absl::StatusOr<v1::ContainsKeyResponse> ContainsKey(const v1::ContainsKeyRequest& request);
  absl::StatusOr<Producer<v1::GetResponse>> Get(const v1::GetRequest& request);
  absl::StatusOr<Producer<v1::FetchResponse>> Fetch(const v1::FetchRequest& request);
  absl::StatusOr<Producer<v1::GroupByResponse>> GroupBy(const v1::GroupByRequest& request);
  absl::StatusOr<v1::SnapshotResponse> Snapshot(const v1::SnapshotRequest& request);
  absl::StatusOr<v1::RenewResponse> Renew(const v1::RenewRequest& request);
  absl::StatusOr<v1::ReleaseResponse> Release(const v1::ReleaseRequest& request);
  absl::StatusOr<v1::GetStatusResponse> GetStatus(const v1::GetStatusRequest& request);

  // In write_handlers.cc.
  absl::StatusOr<Upload<v1::PutResponse>> Put(const v1::PutRequest& request);
  absl::StatusOr<v1::SaveAsResponse> SaveAs(const v1::SaveAsRequest& request);
  absl::StatusOr<v1::DeleteResponse> Delete(const v1::DeleteRequest& request);
  absl::StatusOr<v1::SplitKeysResponse> SplitKeys(const v1::SplitKeysRequest& request);
  absl::StatusOr<v1::UnflattenKeysResponse> UnflattenKeys(const v1::UnflattenKeysRequest& request);
  absl::StatusOr<v1::FlattenKeysResponse> FlattenKeys(const v1::FlattenKeysRequest& request);
  absl::StatusOr<Upload<v1::SetResponse>> Set(const v1::SetRequest& request);
  absl::StatusOr<Upload<v1::UpdateResponse>> Update(const v1::UpdateRequest& request);
  absl::StatusOr<v1::DeleteKeyResponse> DeleteKey(const v1::DeleteKeyRequest& request);
  absl::StatusOr<v1::WriteBackResponse> WriteBack(const v1::WriteBackRequest& request);
  // For a caller that may not write: it succeeds if there is nothing to write back.
  absl::StatusOr<v1::WriteBackResponse> WriteBackNothing(const v1::WriteBackRequest& request);
  absl::StatusOr<v1::SetLockResponse> SetLock(const v1::SetLockRequest& request);

  // In row_handlers.cc. What Wait and Take return refers to their request.
  absl::StatusOr<Upload<v1::AppendResponse>> Append(const v1::AppendRequest& request);
  absl::StatusOr<Awaited<v1::WaitResponse>> Wait(const v1::WaitRequest& request);
  absl::StatusOr<Producer<v1::SampleResponse>> Sample(const v1::SampleRequest& request);
  absl::StatusOr<Awaited<v1::TakeResponse>> Take(const v1::TakeRequest& request);
  absl::StatusOr<Upload<v1::SetRowsResponse>> SetRows(const v1::SetRowsRequest& request);
  absl::StatusOr<Upload<v1::UpdateRowsResponse>> UpdateRows(const v1::UpdateRowsRequest& request);

 private:
  static absl::StatusOr<std::vector<ViewStep>> StepsOf(const v1::View& view);

  // The newest version of the view's name, with the view's content.
  absl::StatusOr<Version> Resolve(const v1::View& view, const Demand& demand);

  absl::StatusOr<v1::Result> AddResult(const Table& content, uint64_t version,
                                       absl::Duration unused_for = {});

  // An upload that commits with `edit(table, value, response)`.
  template <typename Response, typename Request, typename Edit>
  absl::StatusOr<Upload<Response>> Updating(const Request& request, Store::Change change,
                                            Edit edit);

  // Runs an operation on keys, on a view or in place on its name, and keeps its outcomes as
  // results, of which there are `parts` beside the last. `operand`, if it is not null, is a whole
  // value for the operation.
  template <typename Request>
  absl::StatusOr<v1::SplitKeysResponse> Reorganise(const Request& request, int parts,
                                                   const v1::ValueChunk* operand,
                                                   Table::BlockOperation operation);

  // FlattenKeys and UnflattenKeys, given the two forms of the TensorDict method.
  template <typename Response, typename Request, typename Copying, typename InPlace>
  absl::StatusOr<Response> Rename(const Request& request, Copying copying, InPlace in_place);

  absl::StatusOr<std::optional<v1::TakeResponse>> TryTake(const v1::TakeRequest& request);

  const std::string instance_id_ = RandomId();
  Store& store_;
  const MemoryBudget& budget_;
  const c10::Device device_;
  const Monitor& monitor_;
};

// One for each method but Checkpoint. The service binds these, and the fuzzer calls them.
inline constexpr std::tuple kHandlers(
    &Handlers::List, &Handlers::Stat, &Handlers::Describe, &Handlers::Keys, &Handlers::ContainsKey,
    &Handlers::Get, &Handlers::Fetch, &Handlers::GroupBy, &Handlers::Snapshot, &Handlers::Renew,
    &Handlers::Release, &Handlers::GetStatus, &Handlers::Put, &Handlers::SaveAs, &Handlers::Delete,
    &Handlers::SplitKeys, &Handlers::UnflattenKeys, &Handlers::FlattenKeys, &Handlers::Set,
    &Handlers::Update, &Handlers::DeleteKey, &Handlers::WriteBack, &Handlers::SetLock,
    &Handlers::Append, &Handlers::Wait, &Handlers::Sample, &Handlers::Take, &Handlers::SetRows,
    &Handlers::UpdateRows);

}  // namespace tdserve
