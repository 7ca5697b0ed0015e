#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tdserve/call_options.h"
#include "tdserve/future.h"
#include "tdserve/tensor_dict.h"

namespace tdserve {

class RemoteKeysView;
struct Handle;
struct RemoteGrouped;

// Describes a tensordict on a server, or a view of one, without its entries.
struct TensorDictInfo {
  std::string name;
  // The address of the server that holds it.
  std::string server;
  // Rises with every write and never repeats. A result has its source's version until it is written
  // to.
  uint64_t version = 0;
  Shape batch_size;  // Holds kRagged where the members of a lazy stack differ.
  DimNames dim_names;
  bool is_lazy_stack = false;
  int64_t stack_dim = 0;  // Meaningful only for a lazy stack.
  std::string device;     // Where the server keeps the tensors, such as "cpu" or "cuda:0".
  bool is_locked = false;
  // The id of the first row; later rows count up from it. Unset for a view that picks rows.
  std::optional<int64_t> first_row_id;
  // The bound that AppendOptions::max_rows has set, if any.
  std::optional<int64_t> max_rows;
  // The total size of the tensors. Describe and Client::List fill this in; Stat leaves it 0.
  int64_t tensor_bytes = 0;
  // The time left until the server removes it. Infinite for a name without a time to live.
  absl::Duration expires_in = absl::InfiniteDuration();
  // From PutOptions::metadata. Only Describe fills this in.
  std::map<std::string, std::string> metadata;
  // Whether the name is a queue, for Client::OpenQueue. Its batch size is its number of rows.
  bool is_queue = false;
  bool is_replay = false;   // Whether it is a replay buffer, for Client::OpenReplay.
  bool is_weights = false;  // Whether it holds published weights, for Client::Load.
  bool is_durable = true;   // False for a result, and for a name that was made not `durable`.
};

// The result of RemoteTensorDict::Describe.
struct Description {
  TensorDictInfo info;
  std::vector<EntryInfo> entries;  // As from TensorDict::Describe.
};

// The result of RemoteTensorDict::Sample.
struct Sampled {
  TensorDict rows;
  // The id of each drawn row, for UpdateRows. Empty without SampleOptions::with_ids.
  std::vector<int64_t> ids;
};

// The result of RemoteTensorDict::SamplePadded.
struct PaddedSample {
  TensorDict rows;
  TensorDict lengths;        // As in Padded.
  std::vector<int64_t> ids;  // As in Sampled.
};

// The result of Client::Append.
struct Appended {
  uint64_t version = 0;      // The name's version after the append.
  int64_t row_count = 0;     // The number of rows that the name has after the append.
  int64_t first_row_id = 0;  // The id of the first appended row. The others count up from it.
};

// The result of RemoteTensorDict::UpdateRows.
struct UpdatedRows {
  uint64_t version = 0;       // The version after the write.
  int64_t skipped_count = 0;  // The number of ids whose rows had already been dropped or taken.
};

// A handle to a tensordict on a server. A method that TensorDict also has means the same here and
// fails with the same reasons, so its comment gives only the differences. Operations run on the
// server. Tensor data is downloaded only by the Get and Fetch methods, by Sample, and by GroupBy
// for the distinct values.
//
//   RemoteTensorDict rollouts = client["rollouts"];
//   auto reward = rollouts.Index(Slice{0, 64}).GetTensor("reward");  // Downloads only these rows.
//   auto parts = rollouts.SplitKeys({KeySet::Keys({"obs"})});        // Downloads no tensors.
//
// A handle refers to one of three things:
//  - A name, from Client::Put, Client::operator[] or SaveAs. Each call sees the version that is
//    newest at that moment, and sees that one version throughout. Use Snapshot to make several
//    calls on the same version.
//  - A result, from SplitKeys, UnflattenKeys, FlattenKeys, GroupBy, Snapshot, Take or Client::Wait.
//    This is a temporary tensordict on the server, which the client keeps alive while a handle to
//    it or a view of it exists. Writes to a result and to its source never affect each other.
//    Results do not survive a restart of the server.
//  - A view of a name or a result, from At, Index, Select, Reshape and the like. Making a view does
//    not call the server, so a bad key or row is reported only when the view is read. Writing
//    through a view fails with kReadOnly.
//
// A handle is immutable, which is why even the methods that write are const. It is cheap to copy,
// many threads may use it at once, and destroying it never blocks.
//
// Every call to the server may fail in the ways that the comment on Client lists, and with
// kNameNotFound if the name does not exist or the result has expired.
class RemoteTensorDict {
 public:
  // The callback of WithUnflattenedKeys and WithFlattenedKeys.
  using Editor = std::function<absl::Status(const RemoteTensorDict&)>;

  // The name on the server. A result has a random name that starts with "~", and a view has the
  // name of what it views.
  const std::string& name() const;

  // For a handle returned by Client::Put or SaveAs, the version that this write created; otherwise
  // nullopt. Stat may report a later version, if someone has written since. Does not call the
  // server.
  std::optional<uint64_t> written_version() const;

  // Returns the version, the batch size and the other properties of the tensordict as a whole.
  absl::StatusOr<TensorDictInfo> Stat(const CallOptions& call = {}) const;

  // As Stat, and also returns the key, kind, shape and dtype of every entry.
  absl::StatusOr<Description> Describe(const CallOptions& call = {}) const;

  // Returns a view of the keys. The server is not called until the view is used.
  RemoteKeysView Keys(KeysOptions options = {}) const;

  // These return read-only views, which can be chained. They do not call the server.
  RemoteTensorDict At(const NestedKey& key) const;
  RemoteTensorDict Index(const RowIndex& index) const;
  RemoteTensorDict Select(const std::vector<NestedKey>& keys, SelectOptions options = {}) const;
  RemoteTensorDict Exclude(const std::vector<NestedKey>& keys) const;
  RemoteTensorDict IndexAlong(int64_t dim, const RowIndex& index) const;
  RemoteTensorDict IndexPoints(std::vector<int64_t> dims,
                               std::vector<std::vector<int64_t>> positions) const;
  RemoteTensorDict Reshape(Shape sizes) const;
  RemoteTensorDict Flatten(int64_t start_dim = 0, int64_t end_dim = -1) const;
  RemoteTensorDict Unflatten(int64_t dim, Shape sizes) const;
  RemoteTensorDict Squeeze(std::optional<int64_t> dim = std::nullopt) const;
  RemoteTensorDict Unsqueeze(int64_t dim) const;
  RemoteTensorDict Narrow(std::vector<NarrowRange> ranges) const;

  // These download one entry to `download.device`. Any stacking or padding is done on the server's
  // device. The tensors that they return are the caller's own, and writing to them does not affect
  // the server.
  absl::StatusOr<Value> Get(const NestedKey& key, const GetOptions& options = {},
                            const DownloadOptions& download = {}) const;
  absl::StatusOr<at::Tensor> GetTensor(const NestedKey& key,
                                       const DownloadOptions& download = {}) const;
  absl::StatusOr<at::Tensor> GetPadded(const NestedKey& key, const PadOptions& options = {},
                                       const DownloadOptions& download = {}) const;
  absl::StatusOr<JaggedTensor> GetJagged(const NestedKey& key,
                                         const DownloadOptions& download = {}) const;
  absl::StatusOr<NonTensor> GetNonTensor(const NestedKey& key,
                                         const DownloadOptions& download = {}) const;

  // Downloads every entry, all from the same version.
  absl::StatusOr<TensorDict> Fetch(const DownloadOptions& download = {}) const;

  // As Fetch, but the server first pads the content as TensorDict::Pad does.
  absl::StatusOr<Padded> FetchPadded(const PadOptions& options = {},
                                     const DownloadOptions& download = {}) const;

  // Downloads `count` rows that are drawn uniformly at random.
  //
  // Fails with kInvalidValue if `count` is negative, if there are no rows to draw from, or if
  // `count` exceeds the number of rows and `options.replacement` is false. Fails with kIncompatible
  // if there is no batch dimension.
  absl::StatusOr<Sampled> Sample(int64_t count, const SampleOptions& options = {}) const;

  // As Sample, but the server pads the drawn rows as TensorDict::Pad does.
  absl::StatusOr<PaddedSample> SamplePadded(int64_t count, const PadOptions& padding = {},
                                            const SampleOptions& options = {}) const;

  // Returns one result per set, and a last one with the remainder. The predicate of a KeySet::Where
  // runs in the calling thread, on the description of a snapshot, and that snapshot is then split.
  absl::StatusOr<std::vector<RemoteTensorDict>> SplitKeys(const std::vector<KeySet>& sets,
                                                          const SplitKeysOptions& options = {},
                                                          const CallOptions& call = {}) const;

  // These return a result, and leave this tensordict unchanged.
  absl::StatusOr<RemoteTensorDict> UnflattenKeys(std::string_view separator = ".",
                                                 const CallOptions& call = {}) const;
  absl::StatusOr<RemoteTensorDict> FlattenKeys(std::string_view separator = ".",
                                               const CallOptions& call = {}) const;

  // Groups the rows on the server, and keeps them there as a result. Only the distinct values and
  // the groups' offsets are downloaded.
  absl::StatusOr<RemoteGrouped> GroupBy(const NestedKey& key,
                                        const DownloadOptions& download = {}) const;

  // Returns a result with the present content, which later writes to the source do not affect. It
  // shares the source's storage, and reports the version that it was taken from.
  absl::StatusOr<RemoteTensorDict> Snapshot(const CallOptions& call = {}) const;

  // Stores the present content under `name`, replacing whatever that held, and returns a handle to
  // the name. The two share storage on the server. This is how to keep a result for good.
  //
  // Fails as Client::Put does. If the client has several servers, it also fails with kInvalidValue
  // unless `name` belongs on the server that holds this tensordict; see Client::ServerOf.
  absl::StatusOr<RemoteTensorDict> SaveAs(std::string_view name,
                                          const SaveOptions& options = {}) const;

  // Each of these is one atomic write, and returns the new version. Tensors that are passed in must
  // not be written to until the call returns.
  absl::StatusOr<uint64_t> Set(const NestedKey& key, const Value& value,
                               const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> Update(const TensorDict& other, const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> Delete(const NestedKey& key, const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> RenameKey(const NestedKey& old_key, const NestedKey& new_key,
                                     RenameOptions options = {},
                                     const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> SelectInPlace(const std::vector<NestedKey>& keys,
                                         SelectOptions options = {},
                                         const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> ExcludeInPlace(const std::vector<NestedKey>& keys,
                                          const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> UnflattenKeysInPlace(std::string_view separator = ".",
                                                const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> FlattenKeysInPlace(std::string_view separator = ".",
                                              const WriteOptions& write = {}) const;

  // As Update, with the content of `source`. If that lies on the same server it is copied there,
  // and otherwise it passes through this process.
  absl::StatusOr<uint64_t> UpdateFrom(const RemoteTensorDict& source,
                                      const WriteOptions& write = {}) const;

  // Overwrites the rows that `rows` picks with those of `values`, atomically, and returns the new
  // version. Only the entries that `values` has are written. They must have the dtypes and shapes
  // that reading those rows would give, except that a jagged row may change its length. If a row is
  // picked more than once, its last value wins.
  //
  // Fails with kIndexOutOfRange if a row does not exist, with kKeyNotFound if an entry is not
  // stored already, and with kIncompatible if a dtype or a shape differs.
  absl::StatusOr<uint64_t> SetRows(const RowIndex& rows, const TensorDict& values,
                                   const WriteOptions& write = {}) const;

  // As SetRows, but picks the rows by id; `values` has one row for each id. A row's position shifts
  // when earlier rows are dropped or taken, but its id stays the same, so use this when others are
  // appending or taking. Ids come from Sampled, Appended and TensorDictInfo.
  //
  // An id whose row has been dropped or taken is skipped and counted. An id that is negative or has
  // not been given out yet fails with kIndexOutOfRange.
  absl::StatusOr<UpdatedRows> UpdateRows(absl::Span<const int64_t> ids, const TensorDict& values,
                                         const WriteOptions& write = {}) const;

  // Waits until the name exists and has at least `count` rows, and then removes the first `count`.
  // No two calls get the same row. Returns the rows as a result, or a handle to `options.save_as`
  // if that is set. Both names then change in one commit, or neither does.
  //
  // Fails with:
  //  - DEADLINE_EXCEEDED after `options.timeout`.
  //  - kInvalidValue if `count` is below 1 or above the name's `max_rows`, or if `save_as` is this
  //    name or belongs on another server.
  //  - kIncompatible if there is no batch dimension, or for a lazy stack whose stack_dim is not 0.
  //  - kLocked if this name or `save_as` is locked.
  absl::StatusOr<RemoteTensorDict> Take(int64_t count, const TakeOptions& options = {}) const;

  // Moves the entries of each set out of this tensordict and into a result, atomically. The last
  // element returned is this handle. A KeySet::Where takes an extra call to describe the entries;
  // if someone writes between that and the split, the split fails with kVersionConflict.
  absl::StatusOr<std::vector<RemoteTensorDict>> SplitKeysInPlace(
      const std::vector<KeySet>& sets, const SplitKeysOptions& options = {},
      const WriteOptions& write = {}) const;

  // `edit` gets a result that holds the unflattened, or the flattened, form. If `edit` returns OK
  // and has written to that result, its changes are applied to this tensordict in one atomic write.
  // If someone else has written to this tensordict in the meantime, nothing is applied and the call
  // fails with kVersionConflict.
  absl::Status WithUnflattenedKeys(const Editor& edit, std::string_view separator = ".",
                                   const CallOptions& call = {}) const;
  absl::Status WithFlattenedKeys(const Editor& edit, std::string_view separator = ".",
                                 const CallOptions& call = {}) const;

  // Lock and unlock the tensordict for all clients, without changing its version. The lock has no
  // owner, so any client that may write can unlock it.
  //
  // While a name is locked, calls that change its keys, replace it, append to it or take from it
  // fail with kLocked. SetRows, UpdateRows and Client::Delete still work, and it can still expire.
  absl::Status Lock(const CallOptions& call = {}) const;
  absl::Status Unlock(const CallOptions& call = {}) const;

  // The same calls without blocking; see Future. GroupByAsync stops only once the server has
  // answered, because only then can it release its results.
  Future<TensorDictInfo> StatAsync(const CallOptions& call = {}) const;
  Future<Description> DescribeAsync(const CallOptions& call = {}) const;
  Future<Value> GetAsync(const NestedKey& key, const GetOptions& options = {},
                         const DownloadOptions& download = {}) const;
  Future<at::Tensor> GetTensorAsync(const NestedKey& key,
                                    const DownloadOptions& download = {}) const;
  Future<at::Tensor> GetPaddedAsync(const NestedKey& key, const PadOptions& options = {},
                                    const DownloadOptions& download = {}) const;
  Future<JaggedTensor> GetJaggedAsync(const NestedKey& key,
                                      const DownloadOptions& download = {}) const;
  Future<NonTensor> GetNonTensorAsync(const NestedKey& key,
                                      const DownloadOptions& download = {}) const;
  Future<TensorDict> FetchAsync(const DownloadOptions& download = {}) const;
  Future<Padded> FetchPaddedAsync(const PadOptions& options = {},
                                  const DownloadOptions& download = {}) const;
  Future<Sampled> SampleAsync(int64_t count, const SampleOptions& options = {}) const;
  Future<PaddedSample> SamplePaddedAsync(int64_t count, const PadOptions& padding = {},
                                         const SampleOptions& options = {}) const;
  Future<std::vector<RemoteTensorDict>> SplitKeysAsync(const std::vector<KeySet>& sets,
                                                       const SplitKeysOptions& options = {},
                                                       const CallOptions& call = {}) const;
  Future<RemoteTensorDict> UnflattenKeysAsync(std::string_view separator = ".",
                                              const CallOptions& call = {}) const;
  Future<RemoteTensorDict> FlattenKeysAsync(std::string_view separator = ".",
                                            const CallOptions& call = {}) const;
  Future<RemoteGrouped> GroupByAsync(const NestedKey& key,
                                     const DownloadOptions& download = {}) const;
  Future<RemoteTensorDict> SnapshotAsync(const CallOptions& call = {}) const;
  Future<RemoteTensorDict> SaveAsAsync(std::string_view name,
                                       const SaveOptions& options = {}) const;
  Future<uint64_t> SetAsync(const NestedKey& key, const Value& value,
                            const WriteOptions& write = {}) const;
  Future<uint64_t> UpdateAsync(const TensorDict& other, const WriteOptions& write = {}) const;
  Future<uint64_t> DeleteAsync(const NestedKey& key, const WriteOptions& write = {}) const;
  Future<uint64_t> RenameKeyAsync(const NestedKey& old_key, const NestedKey& new_key,
                                  RenameOptions options = {}, const WriteOptions& write = {}) const;
  Future<uint64_t> SelectInPlaceAsync(const std::vector<NestedKey>& keys,
                                      SelectOptions options = {},
                                      const WriteOptions& write = {}) const;
  Future<uint64_t> ExcludeInPlaceAsync(const std::vector<NestedKey>& keys,
                                       const WriteOptions& write = {}) const;
  Future<uint64_t> UnflattenKeysInPlaceAsync(std::string_view separator = ".",
                                             const WriteOptions& write = {}) const;
  Future<uint64_t> FlattenKeysInPlaceAsync(std::string_view separator = ".",
                                           const WriteOptions& write = {}) const;
  Future<uint64_t> UpdateFromAsync(const RemoteTensorDict& source,
                                   const WriteOptions& write = {}) const;
  Future<uint64_t> SetRowsAsync(const RowIndex& rows, const TensorDict& values,
                                const WriteOptions& write = {}) const;
  Future<UpdatedRows> UpdateRowsAsync(absl::Span<const int64_t> ids, const TensorDict& values,
                                      const WriteOptions& write = {}) const;
  Future<RemoteTensorDict> TakeAsync(int64_t count, const TakeOptions& options = {}) const;
  Future<std::vector<RemoteTensorDict>> SplitKeysInPlaceAsync(const std::vector<KeySet>& sets,
                                                              const SplitKeysOptions& options = {},
                                                              const WriteOptions& write = {}) const;
  Future<void> LockAsync(const CallOptions& call = {}) const;
  Future<void> UnlockAsync(const CallOptions& call = {}) const;

 private:
  friend struct Handle;
  friend class Groups<RemoteTensorDict>;

  explicit RemoteTensorDict(std::shared_ptr<const Handle> handle) : handle_(std::move(handle)) {}
  RemoteTensorDict RowRange(int64_t start, int64_t stop) const { return Index(Slice{start, stop}); }

  std::shared_ptr<const Handle> handle_;
};

// The keys of a RemoteTensorDict, as returned by RemoteTensorDict::Keys. Like KeysView it stores no
// keys: each method asks the server, and so sees the newest version. The view holds its own copy of
// the handle, which keeps a result alive. Many threads may use it at once.
class RemoteKeysView {
 public:
  // Downloads the keys, filtered and ordered as the KeysOptions say.
  absl::StatusOr<std::vector<NestedKey>> List(const CallOptions& call = {}) const;

  // As KeysView::Contains. This is one small call, however many keys there are.
  absl::StatusOr<bool> Contains(const NestedKey& key, const CallOptions& call = {}) const;

  // The same calls without blocking; see Future.
  Future<std::vector<NestedKey>> ListAsync(const CallOptions& call = {}) const;
  Future<bool> ContainsAsync(const NestedKey& key, const CallOptions& call = {}) const;

 private:
  friend class RemoteTensorDict;
  RemoteKeysView(RemoteTensorDict td, KeysOptions options)
      : td_(std::move(td)), options_(std::move(options)) {}

  RemoteTensorDict td_;
  KeysOptions options_;
};

// The result of RemoteGrouped::FetchPadded.
struct PaddedGroups {
  Groups<TensorDict> values;
  Groups<TensorDict> lengths;  // As in Padded, for each group.
};

// The result of RemoteTensorDict::GroupBy. The grouped rows stay on the server while this object,
// or a handle that came from its `groups`, exists. Many threads may read it at once.
//
//   auto grouped = rollouts.GroupBy("uid");
//   if (!grouped.ok()) return grouped.status();
//   auto reward = grouped->groups[0].GetTensor("reward");  // One entry of one group.
//   auto all = grouped->Fetch();                           // Every entry of every group.
struct RemoteGrouped {
  // The sorted distinct values, as in Grouped. They have already been downloaded.
  Value values;
  // A read-only view for each group. Nothing is downloaded until one is read.
  Groups<RemoteTensorDict> groups;

  // Downloads all the groups in one call.
  absl::StatusOr<Groups<TensorDict>> Fetch(const DownloadOptions& download = {}) const;

  // Likewise, padded as by TensorDict::Pad. All groups get the same sizes.
  absl::StatusOr<PaddedGroups> FetchPadded(const PadOptions& options = {},
                                           const DownloadOptions& download = {}) const;

  // Downloads an int64 tensor that has, for each row of groups.rows(), its position in the source.
  absl::StatusOr<at::Tensor> FetchIndices(const DownloadOptions& download = {}) const;

  // The same calls without blocking; see Future.
  Future<Groups<TensorDict>> FetchAsync(const DownloadOptions& download = {}) const;
  Future<PaddedGroups> FetchPaddedAsync(const PadOptions& options = {},
                                        const DownloadOptions& download = {}) const;
  Future<at::Tensor> FetchIndicesAsync(const DownloadOptions& download = {}) const;

 private:
  friend class RemoteTensorDict;
  RemoteGrouped(Value distinct, Groups<RemoteTensorDict> parts, RemoteTensorDict indices)
      : values(std::move(distinct)), groups(std::move(parts)), indices_(std::move(indices)) {}

  RemoteTensorDict indices_;
};

}  // namespace tdserve
