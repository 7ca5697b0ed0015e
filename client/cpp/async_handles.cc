// The Async forms of the methods of a tensordict's handle.

#include "client/cpp/async.h"
#include "tdserve/remote_tensor_dict.h"

namespace tdserve {
namespace {

// GroupBy has no request id by which to ask what became of it, so a stop is held back until its
// first message has named the results.
absl::StatusOr<RemoteGrouped> GroupByThenStop(const RemoteTensorDict& td, const NestedKey& key,
                                              const DownloadOptions& download) {
  std::stop_source stop;
  std::optional<std::stop_callback<std::function<void()>>> forward;
  DownloadOptions own = download;
  own.call.stop_token = stop.get_token();
  own.call.on_progress = [&](int64_t done_bytes, int64_t total_bytes) {
    if (!forward) forward.emplace(download.call.stop_token, [&stop] { stop.request_stop(); });
    if (download.call.on_progress) download.call.on_progress(done_bytes, total_bytes);
  };
  return td.GroupBy(key, own);
}

}  // namespace

Future<TensorDictInfo> RemoteTensorDict::StatAsync(const CallOptions& call) const {
  return StartAsync(&RemoteTensorDict::Stat, *this, call);
}

Future<Description> RemoteTensorDict::DescribeAsync(const CallOptions& call) const {
  return StartAsync(&RemoteTensorDict::Describe, *this, call);
}

Future<Value> RemoteTensorDict::GetAsync(const NestedKey& key, const GetOptions& options,
                                         const DownloadOptions& download) const {
  return StartAsync(&RemoteTensorDict::Get, *this, key, options, download);
}

Future<at::Tensor> RemoteTensorDict::GetTensorAsync(const NestedKey& key,
                                                    const DownloadOptions& download) const {
  return StartAsync(&RemoteTensorDict::GetTensor, *this, key, download);
}

Future<at::Tensor> RemoteTensorDict::GetPaddedAsync(const NestedKey& key, const PadOptions& options,
                                                    const DownloadOptions& download) const {
  return StartAsync(&RemoteTensorDict::GetPadded, *this, key, options, download);
}

Future<JaggedTensor> RemoteTensorDict::GetJaggedAsync(const NestedKey& key,
                                                      const DownloadOptions& download) const {
  return StartAsync(&RemoteTensorDict::GetJagged, *this, key, download);
}

Future<NonTensor> RemoteTensorDict::GetNonTensorAsync(const NestedKey& key,
                                                      const DownloadOptions& download) const {
  return StartAsync(&RemoteTensorDict::GetNonTensor, *this, key, download);
}

Future<TensorDict> RemoteTensorDict::FetchAsync(const DownloadOptions& download) const {
  return StartAsync(&RemoteTensorDict::Fetch, *this, download);
}

Future<Padded> RemoteTensorDict::FetchPaddedAsync(const PadOptions& options,
                                                  const DownloadOptions& download) const {
  return StartAsync(&RemoteTensorDict::FetchPadded, *this, options, download);
}

Future<Sampled> RemoteTensorDict::SampleAsync(int64_t count, const SampleOptions& options) const {
  return StartAsync(&RemoteTensorDict::Sample, *this, count, options);
}

Future<PaddedSample> RemoteTensorDict::SamplePaddedAsync(int64_t count, const PadOptions& padding,
                                                         const SampleOptions& options) const {
  return StartAsync(&RemoteTensorDict::SamplePadded, *this, count, padding, options);
}

Future<std::vector<RemoteTensorDict>> RemoteTensorDict::SplitKeysAsync(
    const std::vector<KeySet>& sets, const SplitKeysOptions& options,
    const CallOptions& call) const {
  return StartAsync(&RemoteTensorDict::SplitKeys, *this, sets, options, call);
}

Future<RemoteTensorDict> RemoteTensorDict::UnflattenKeysAsync(std::string_view separator,
                                                              const CallOptions& call) const {
  return StartAsync(&RemoteTensorDict::UnflattenKeys, *this, separator, call);
}

Future<RemoteTensorDict> RemoteTensorDict::FlattenKeysAsync(std::string_view separator,
                                                            const CallOptions& call) const {
  return StartAsync(&RemoteTensorDict::FlattenKeys, *this, separator, call);
}

Future<RemoteGrouped> RemoteTensorDict::GroupByAsync(const NestedKey& key,
                                                     const DownloadOptions& download) const {
  return StartAsync(GroupByThenStop, *this, key, download);
}

Future<RemoteTensorDict> RemoteTensorDict::SnapshotAsync(const CallOptions& call) const {
  return StartAsync(&RemoteTensorDict::Snapshot, *this, call);
}

Future<RemoteTensorDict> RemoteTensorDict::SaveAsAsync(std::string_view name,
                                                       const SaveOptions& options) const {
  return StartAsync(&RemoteTensorDict::SaveAs, *this, name, options);
}

Future<uint64_t> RemoteTensorDict::SetAsync(const NestedKey& key, const Value& value,
                                            const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::Set, *this, key, value, write);
}

Future<uint64_t> RemoteTensorDict::UpdateAsync(const TensorDict& other,
                                               const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::Update, *this, other, write);
}

Future<uint64_t> RemoteTensorDict::DeleteAsync(const NestedKey& key,
                                               const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::Delete, *this, key, write);
}

Future<uint64_t> RemoteTensorDict::RenameKeyAsync(const NestedKey& old_key,
                                                  const NestedKey& new_key, RenameOptions options,
                                                  const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::RenameKey, *this, old_key, new_key, options, write);
}

Future<uint64_t> RemoteTensorDict::SelectInPlaceAsync(const std::vector<NestedKey>& keys,
                                                      SelectOptions options,
                                                      const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::SelectInPlace, *this, keys, options, write);
}

Future<uint64_t> RemoteTensorDict::ExcludeInPlaceAsync(const std::vector<NestedKey>& keys,
                                                       const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::ExcludeInPlace, *this, keys, write);
}

Future<uint64_t> RemoteTensorDict::UnflattenKeysInPlaceAsync(std::string_view separator,
                                                             const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::UnflattenKeysInPlace, *this, separator, write);
}

Future<uint64_t> RemoteTensorDict::FlattenKeysInPlaceAsync(std::string_view separator,
                                                           const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::FlattenKeysInPlace, *this, separator, write);
}

Future<uint64_t> RemoteTensorDict::UpdateFromAsync(const RemoteTensorDict& source,
                                                   const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::UpdateFrom, *this, source, write);
}

Future<uint64_t> RemoteTensorDict::SetRowsAsync(const RowIndex& rows, const TensorDict& values,
                                                const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::SetRows, *this, rows, values, write);
}

Future<UpdatedRows> RemoteTensorDict::UpdateRowsAsync(absl::Span<const int64_t> ids,
                                                      const TensorDict& values,
                                                      const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::UpdateRows, *this, ids, values, write);
}

Future<RemoteTensorDict> RemoteTensorDict::TakeAsync(int64_t count,
                                                     const TakeOptions& options) const {
  return StartAsync(&RemoteTensorDict::Take, *this, count, options);
}

Future<std::vector<RemoteTensorDict>> RemoteTensorDict::SplitKeysInPlaceAsync(
    const std::vector<KeySet>& sets, const SplitKeysOptions& options,
    const WriteOptions& write) const {
  return StartAsync(&RemoteTensorDict::SplitKeysInPlace, *this, sets, options, write);
}

Future<void> RemoteTensorDict::LockAsync(const CallOptions& call) const {
  return StartAsync(&RemoteTensorDict::Lock, *this, call);
}

Future<void> RemoteTensorDict::UnlockAsync(const CallOptions& call) const {
  return StartAsync(&RemoteTensorDict::Unlock, *this, call);
}

Future<std::vector<NestedKey>> RemoteKeysView::ListAsync(const CallOptions& call) const {
  return StartAsync(&RemoteKeysView::List, *this, call);
}

Future<bool> RemoteKeysView::ContainsAsync(const NestedKey& key, const CallOptions& call) const {
  return StartAsync(&RemoteKeysView::Contains, *this, key, call);
}

Future<Groups<TensorDict>> RemoteGrouped::FetchAsync(const DownloadOptions& download) const {
  return StartAsync(&RemoteGrouped::Fetch, *this, download);
}

Future<PaddedGroups> RemoteGrouped::FetchPaddedAsync(const PadOptions& options,
                                                     const DownloadOptions& download) const {
  return StartAsync(&RemoteGrouped::FetchPadded, *this, options, download);
}

Future<at::Tensor> RemoteGrouped::FetchIndicesAsync(const DownloadOptions& download) const {
  return StartAsync(&RemoteGrouped::FetchIndices, *this, download);
}

}  // namespace tdserve
