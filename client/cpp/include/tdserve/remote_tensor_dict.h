#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tdserve/call_options.h"
#include "tdserve/tensor_dict.h"

namespace tdserve {

class RemoteKeysView;
struct Handle;
struct RemoteGrouped;

// A stored tensordict, or a view of one, without its entries.
struct TensorDictInfo {
  std::string name;
  std::string server;  // Its address.
  uint64_t version = 0;
  Shape batch_size;
  DimNames dim_names;
  bool is_lazy_stack = false;
  int64_t stack_dim = 0;
  std::string device;  // On the server.
  bool is_locked = false;
  std::optional<int64_t> first_row_id;  // Unset for a view that picks rows.
  std::optional<int64_t> max_rows;
  int64_t tensor_bytes = 0;  // Only from Describe and Client::List.
  absl::Duration expires_in = absl::InfiniteDuration();
};

struct Description {
  TensorDictInfo info;
  std::vector<EntryInfo> entries;
};

struct Sampled {
  TensorDict rows;
  std::vector<int64_t> ids;
};

struct UpdatedRows {
  uint64_t version = 0;
  int64_t skipped_count = 0;  // Ids whose rows had been dropped.
};

// A handle to a tensordict on a server. Methods mean what those of TensorDict mean, and fail with
// the same reasons. Only the getters, Fetch and Sample download data; every other read returns
// metadata or another handle.
//
// A handle is one of three things:
//  - A name, from Client. It sees the newest version at each call.
//  - A result, from SplitKeys, UnflattenKeys, FlattenKeys, GroupBy or Snapshot. It stays on the
//    server while a handle to it lives, and writing to it never affects its source.
//  - A view of either, from At, Index, Select or Exclude. Making one costs no call, so a bad key or
//    row is reported when it is read. Writing to it fails with kReadOnly.
//
// Handles are cheap to copy and can be used from many threads. Destroying one never blocks. Any
// call may also fail with kNameNotFound, UNAVAILABLE, DEADLINE_EXCEEDED or CANCELLED.
class RemoteTensorDict {
 public:
  using Editor = std::function<absl::Status(const RemoteTensorDict&)>;

  // The stored name, or a result's random one.
  const std::string& name() const;

  // For the handle that Put or SaveAs has returned, the version that this very write made. Stat
  // gives the newest, which may already be another writer's. Makes no call.
  std::optional<uint64_t> written_version() const;

  absl::StatusOr<TensorDictInfo> Stat(const CallOptions& call = {}) const;
  absl::StatusOr<Description> Describe(const CallOptions& call = {}) const;
  RemoteKeysView Keys(KeysOptions options = {}) const;

  RemoteTensorDict At(const NestedKey& key) const;
  RemoteTensorDict Index(const RowIndex& index) const;
  RemoteTensorDict Select(const std::vector<NestedKey>& keys, SelectOptions options = {}) const;
  RemoteTensorDict Exclude(const std::vector<NestedKey>& keys) const;

  // Stacking and padding happen on the server's device. What is returned belongs to the caller.
  absl::StatusOr<Value> Get(const NestedKey& key, const GetOptions& options = {},
                            const DownloadOptions& download = {}) const;
  absl::StatusOr<at::Tensor> GetTensor(const NestedKey& key,
                                       const DownloadOptions& download = {}) const;
  absl::StatusOr<at::Tensor> GetPadded(const NestedKey& key, PadOptions options = {},
                                       const DownloadOptions& download = {}) const;
  absl::StatusOr<JaggedTensor> GetJagged(const NestedKey& key,
                                         const DownloadOptions& download = {}) const;
  absl::StatusOr<NonTensor> GetNonTensor(const NestedKey& key,
                                         const DownloadOptions& download = {}) const;

  // Downloads everything, from one version.
  absl::StatusOr<TensorDict> Fetch(const DownloadOptions& download = {}) const;
  absl::StatusOr<Padded> FetchPadded(PadOptions options = {},
                                     const DownloadOptions& download = {}) const;

  // Draws rows uniformly, gathering them on the server's device.
  absl::StatusOr<Sampled> Sample(int64_t count, const SampleOptions& options = {}) const;

  // Predicates run here, on the description of one version.
  absl::StatusOr<std::vector<RemoteTensorDict>> SplitKeys(const std::vector<KeySet>& sets,
                                                          const SplitKeysOptions& options = {},
                                                          const CallOptions& call = {}) const;
  absl::StatusOr<RemoteTensorDict> UnflattenKeys(std::string_view separator = ".",
                                                 const CallOptions& call = {}) const;
  absl::StatusOr<RemoteTensorDict> FlattenKeys(std::string_view separator = ".",
                                               const CallOptions& call = {}) const;

  // Downloads only the distinct values and the groups' offsets.
  absl::StatusOr<RemoteGrouped> GroupBy(const NestedKey& key,
                                        const DownloadOptions& download = {}) const;

  // Pins the present content. It reports the version that it was taken from.
  absl::StatusOr<RemoteTensorDict> Snapshot(const CallOptions& call = {}) const;

  // Gives the present content a lasting name, sharing its storage. With several servers,
  // kInvalidValue unless that name belongs on this one.
  absl::StatusOr<RemoteTensorDict> SaveAs(std::string_view name,
                                          const SaveOptions& options = {}) const;

  // Writes are atomic, and return the new version.
  absl::StatusOr<uint64_t> Set(const NestedKey& key, const Value& value,
                               const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> Update(const TensorDict& other, const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> Delete(const NestedKey& key, const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> UnflattenKeysInPlace(std::string_view separator = ".",
                                                const WriteOptions& write = {}) const;
  absl::StatusOr<uint64_t> FlattenKeysInPlace(std::string_view separator = ".",
                                              const WriteOptions& write = {}) const;

  // Overwrite, in some rows, the entries that `values` has. These must be stored, with the same
  // dtypes and shapes; only a jagged row may change its length. kIndexOutOfRange for a row, or an
  // id, that has never existed.
  absl::StatusOr<uint64_t> SetRows(const RowIndex& rows, const TensorDict& values,
                                   const WriteOptions& write = {}) const;
  absl::StatusOr<UpdatedRows> UpdateRows(absl::Span<const int64_t> ids, const TensorDict& values,
                                         const WriteOptions& write = {}) const;

  // Waits until there are `count` rows, and removes and returns the first that many. No two calls
  // get the same row.
  absl::StatusOr<RemoteTensorDict> Take(int64_t count, const TakeOptions& options = {}) const;

  // The last part is this handle. With a predicate, kVersionConflict if the name changes meanwhile.
  absl::StatusOr<std::vector<RemoteTensorDict>> SplitKeysInPlace(
      const std::vector<KeySet>& sets, const SplitKeysOptions& options = {},
      const WriteOptions& write = {}) const;

  // The write-back is atomic. If someone else wrote meanwhile, it fails with kVersionConflict.
  absl::Status WithUnflattenedKeys(const Editor& edit, std::string_view separator = ".",
                                   const CallOptions& call = {}) const;
  absl::Status WithFlattenedKeys(const Editor& edit, std::string_view separator = ".",
                                 const CallOptions& call = {}) const;

  // For all clients. A lock blocks changes of keys, Put, Append and Take, but not writes to rows,
  // Client::Delete or expiry.
  absl::Status Lock(const CallOptions& call = {}) const;
  absl::Status Unlock(const CallOptions& call = {}) const;

 private:
  friend struct Handle;
  friend class Groups<RemoteTensorDict>;

  explicit RemoteTensorDict(std::shared_ptr<const Handle> handle) : handle_(std::move(handle)) {}
  RemoteTensorDict RowRange(int64_t start, int64_t stop) const { return Index(Slice{start, stop}); }

  std::shared_ptr<const Handle> handle_;
};

// As KeysView. Each use asks the server; Contains is one small call however many keys there are.
class RemoteKeysView {
 public:
  absl::StatusOr<std::vector<NestedKey>> List(const CallOptions& call = {}) const;
  absl::StatusOr<bool> Contains(const NestedKey& key, const CallOptions& call = {}) const;

 private:
  friend class RemoteTensorDict;
  RemoteKeysView(RemoteTensorDict td, KeysOptions options)
      : td_(std::move(td)), options_(std::move(options)) {}

  RemoteTensorDict td_;
  KeysOptions options_;
};

struct RemoteGrouped {
  // As in Grouped.
  Value values;
  Groups<RemoteTensorDict> groups;

  // Download all groups in one stream, and the row that each of groups.rows() came from.
  absl::StatusOr<Groups<TensorDict>> Fetch(const DownloadOptions& download = {}) const;
  absl::StatusOr<at::Tensor> FetchIndices(const DownloadOptions& download = {}) const;

 private:
  friend class RemoteTensorDict;
  RemoteGrouped(Value distinct, Groups<RemoteTensorDict> parts, RemoteTensorDict indices)
      : values(std::move(distinct)), groups(std::move(parts)), indices_(std::move(indices)) {}

  RemoteTensorDict indices_;
};

}  // namespace tdserve
