#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/status/statusor.h>
#include <absl/types/span.h>

#include "tdserve/entry_info.h"
#include "tdserve/groups.h"
#include "tdserve/jagged_tensor.h"
#include "tdserve/key_set.h"
#include "tdserve/nested_key.h"
#include "tdserve/non_tensor.h"
#include "tdserve/options.h"
#include "tdserve/row_index.h"
#include "tdserve/status.h"

namespace tdserve {

// These types contain a TensorDict, so they are defined after it, in value.h. That header is
// included at the end of this one.
class KeysView;
class Value;
struct GetOptions;
struct Grouped;
struct Padded;
struct SplitKeysOptions;

// The optional properties of a new TensorDict.
struct TensorDictOptions {
  // The names of the batch dimensions: either empty, or one element per dimension.
  DimNames names;
  // If set, a tensor that is on another device is copied to this one when it is added.
  std::optional<c10::Device> device;
};

// A batch of named tensors in this process: the C++ counterpart of Python's tensordict.TensorDict.
// RemoteTensorDict has the same operations for one that is on a server.
//
//   auto td = TensorDict::FromEntries({{"reward", rewards}, {{"next", "obs"}, pixels}}, {256});
//   if (!td.ok()) return td.status();
//   auto obs = td->GetTensor({"next", "obs"});
//   auto first_ten = td->Index(Slice{0, 10});
//   auto parts = td->SplitKeys({KeySet::Keys({"reward"})});
//
// A TensorDict has one of two forms:
//  - A dense tensordict maps names to entries, in insertion order. An entry is a nested tensordict
//    or a leaf: a tensor, a JaggedTensor or a NonTensor. Every entry's shape starts with the
//    tensordict's batch size. A row is one position along the first batch dimension.
//  - A lazy stack is a list of tensordicts, its members, which behaves as if they were stacked
//    along one more batch dimension. They have equally many batch dimensions, but may differ in
//    keys, shapes and batch sizes. The stack has the keys that all of its members have.
//
// A TensorDict is a value, and copying it is cheap. Setting or deleting an entry of a copy never
// affects the original. The two do share their tensors, so writing into a tensor shows in both.
// Like a standard container, one object may be read by many threads at once, or changed by one.
//
// A call that fails changes nothing. The comments below name failures by their Reason, and leave
// out those that many calls have in common:
//  - kLocked, from any call that would change a locked tensordict.
//  - kKeyNotFound, for a NestedKey that has no names.
//  - kOutOfMemory, from any call that allocates.
//  - kLimitExceeded, for a key, a shape or an index that is larger than the default Limits allow.
class TensorDict {
 public:
  // The callback of WithUnflattenedKeys and WithFlattenedKeys.
  using Editor = std::function<absl::Status(TensorDict&)>;

  // Makes a dense tensordict with no entries and no batch dimensions.
  TensorDict();

  // Makes a dense tensordict with no entries. Fails with kInvalidValue if a size is negative, or if
  // the dimension names repeat or are not one per dimension.
  static absl::StatusOr<TensorDict> Create(Shape batch_size, TensorDictOptions options = {});

  // Calls Create, and then Set for each entry in order. Fails as they do.
  static absl::StatusOr<TensorDict> FromEntries(
      const std::vector<std::pair<NestedKey, Value>>& entries, Shape batch_size = {},
      TensorDictOptions options = {});

  // Makes a lazy stack of `members`, without copying their tensors. The new batch dimension is
  // inserted at `stack_dim`, which counts from the end if it is negative. Fails with kIncompatible
  // if there are no members, if their numbers of batch dimensions differ, or if `stack_dim` is out
  // of range.
  static absl::StatusOr<TensorDict> LazyStack(std::vector<TensorDict> members,
                                              int64_t stack_dim = 0);

  // The sizes of the batch dimensions. A lazy stack has kRagged where its members' sizes differ.
  const Shape& batch_size() const;
  int64_t batch_dims() const;
  // One element per batch dimension, which is nullopt if the dimension has no name.
  DimNames names() const;
  // The device of all the tensors, if one was given to Create or To. Otherwise each tensor stays on
  // the device that it came from. A lazy stack has a device if all its members have the same one.
  std::optional<c10::Device> device() const;

  bool is_lazy_stack() const;
  // The batch dimension that runs over the members of a lazy stack. 0 for a dense tensordict.
  int64_t stack_dim() const;
  // The members of a lazy stack; empty for a dense tensordict. Valid until this object is changed
  // or destroyed.
  absl::Span<const TensorDict> members() const;

  // Returns a view of the keys. Called on a variable, the view refers to that variable: it shows
  // later changes, and must not outlive it. Called on a temporary, the view keeps its own copy.
  KeysView Keys(KeysOptions options = {}) const&;
  KeysView Keys(KeysOptions options = {}) &&;

  // Describes every entry at every depth. A nested tensordict comes before its own entries.
  std::vector<EntryInfo> Describe() const;

  // Returns the entry at `key`. The result shares the entry's storage, unless it has to be stacked,
  // padded or joined. A missing key is not an error: it gives `options.default_value` if that is
  // set, and otherwise a Value that is none.
  //
  // Fails with kIncompatible if the members of a lazy stack cannot take the form in `options.as`.
  // Fails with kInvalidValue if there is no default and the key continues past a tensor, or if a
  // jagged or strided nested tensor is asked of members that are themselves stacked or jagged.
  absl::StatusOr<Value> Get(const NestedKey& key) const;
  absl::StatusOr<Value> Get(const NestedKey& key, const GetOptions& options) const;

  // Typed forms of Get. GetPadded uses GetAs::kPaddedTensor, GetJagged uses GetAs::kJaggedTensor,
  // and At returns a nested tensordict. They fail with kKeyNotFound if the key is missing or
  // continues past a leaf, with kWrongType if the entry is of another kind, and otherwise as Get
  // does. At returns a copy, so use Set with a nested key to change a nested tensordict.
  absl::StatusOr<at::Tensor> GetTensor(const NestedKey& key) const;
  absl::StatusOr<at::Tensor> GetPadded(const NestedKey& key, const PadOptions& options = {}) const;
  absl::StatusOr<JaggedTensor> GetJagged(const NestedKey& key) const;
  absl::StatusOr<NonTensor> GetNonTensor(const NestedKey& key) const;
  absl::StatusOr<TensorDict> At(const NestedKey& key) const;

  // Stores `value` at `key`, and creates any missing parents. A new entry goes last, and a replaced
  // one keeps its position. The entry shares the storage of `value`, unless that has to be copied
  // to device(). On a lazy stack, each member gets its slice of `value`.
  //
  // Fails with:
  //  - kIncompatible if the value's shape does not start with the batch size, or its dimension
  //    names conflict with this tensordict's. Tensors are never broadcast.
  //  - kKeyConflict if the key continues past a leaf.
  //  - kWrongType if the value's Kind cannot be an entry, or if it is a tensor that is undefined,
  //    sparse, nested, on the meta device or of an unsupported dtype.
  //  - kInvalidValue if a name is not UTF-8.
  absl::Status Set(const NestedKey& key, Value value);

  // Sets every entry of `other`. Where both have a nested tensordict under one key, the two are
  // merged. Fails as Set does, and with kIncompatible if this is dense and `other` is a lazy stack
  // whose members cannot be stacked.
  absl::Status Update(const TensorDict& other);

  // Removes the entry at `key`. In a lazy stack, removes it from every member that has it. Fails
  // with kKeyNotFound if it is missing, and with kInvalidValue if the key continues past a tensor.
  absl::Status Delete(const NestedKey& key);

  // Moves the entry at `old_key` to `new_key`, as Set and Delete would. Fails as they do, and with
  // kKeyConflict if `options.safe` is set and `new_key` exists.
  absl::Status RenameKey(const NestedKey& old_key, const NestedKey& new_key,
                         RenameOptions options = {});

  // Returns a tensordict with only these entries, in the order of `keys`, sharing their storage.
  // Fails with kKeyNotFound for a missing key, unless `options.strict` is false.
  absl::StatusOr<TensorDict> Select(const std::vector<NestedKey>& keys,
                                    SelectOptions options = {}) const;

  // Returns a tensordict with all entries but these, sharing their storage. Missing keys are
  // ignored.
  absl::StatusOr<TensorDict> Exclude(const std::vector<NestedKey>& keys) const;

  // Returns the rows that `index` picks. One row or a slice shares storage with this tensordict,
  // and a list or a mask copies the rows. There are two exceptions: a slice with a step copies
  // jagged tensors and non-tensor stacks, and picking members of a lazy stack never copies them.
  //
  // Fails with kIndexOutOfRange if a row does not exist or a mask has the wrong length, with
  // kInvalidValue if a slice's step is below 1, and with kIncompatible if there is no batch
  // dimension.
  absl::StatusOr<TensorDict> Index(const RowIndex& index) const;

  // In the methods below, `dim` is a batch dimension, and counts from the end if it is negative.
  // One that does not exist fails with kIndexOutOfRange. The results share storage wherever strides
  // allow. If the rows of a jagged tensor or the members of a lazy stack have to be regrouped, the
  // result is a lazy stack with a member for each part.

  // As Index, along any batch dimension: IndexAlong(1, -1) is Python's td[:, -1].
  absl::StatusOr<TensorDict> IndexAlong(int64_t dim, const RowIndex& index) const;

  // Picks single elements: IndexPoints({0, 1}, {xs, ys}) is Python's td[xs, ys]. One unnamed
  // dimension takes the place of `dims` if they are adjacent, and otherwise comes first. Fails with
  // kInvalidValue unless `dims` rise and each has an equally long list of positions.
  absl::StatusOr<TensorDict> IndexPoints(std::vector<int64_t> dims,
                                         std::vector<std::vector<int64_t>> positions) const;

  // Gives the batch these sizes, and no dimension names. One size may be -1, for whatever is left.
  // Fails with kIncompatible if they do not fit the number of elements.
  absl::StatusOr<TensorDict> Reshape(Shape sizes) const;

  // Makes one unnamed dimension of those from `start_dim` to `end_dim`, both included. Fails with
  // kInvalidValue if `end_dim` comes before `start_dim`.
  absl::StatusOr<TensorDict> Flatten(int64_t start_dim = 0, int64_t end_dim = -1) const;

  // Makes several dimensions of one, with sizes as for Reshape. The last gets its name.
  absl::StatusOr<TensorDict> Unflatten(int64_t dim, Shape sizes) const;

  // Removes the batch dimensions of size 1, or only `dim` if that is given and has size 1.
  absl::StatusOr<TensorDict> Squeeze(std::optional<int64_t> dim = std::nullopt) const;

  // Adds a batch dimension of size 1, which is dimension `dim` of the result.
  absl::StatusOr<TensorDict> Unsqueeze(int64_t dim) const;

  // Cuts tensors down to boxes, one range after another, and keeps the other entries. The result
  // shares storage. Narrow({{"w", 0, 2, 4}, {"w", 1, 0, 8}}) holds w[2:6, 0:8] as "w".
  //
  // Fails with kKeyNotFound, with kWrongType unless the entry is a dense tensor outside any lazy
  // stack, with kInvalidValue for a batch dimension, and with kIndexOutOfRange.
  absl::StatusOr<TensorDict> Narrow(std::vector<NarrowRange> ranges) const;

  // Divides the entries among sets.size() + 1 tensordicts: one for each set, and a last one with
  // the entries that no set took. Sets are applied in order, and an entry that one has taken is
  // missing for those after it. The parts share this tensordict's storage, except that a leaf taken
  // out of a nested lazy stack is stacked, which copies it.
  //
  // Fails with kKeyNotFound for a missing key, unless `options.strict` is false. Fails with
  // kIncompatible if an entry is renamed out of a nested lazy stack and cannot be stacked. Placing
  // a renamed entry or a default can fail as Set does.
  absl::StatusOr<std::vector<TensorDict>> SplitKeys(const std::vector<KeySet>& sets) const;
  absl::StatusOr<std::vector<TensorDict>> SplitKeys(const std::vector<KeySet>& sets,
                                                    const SplitKeysOptions& options) const;

  // As SplitKeys, and also replaces this tensordict with the last part.
  absl::StatusOr<std::vector<TensorDict>> SplitKeysInPlace(const std::vector<KeySet>& sets);
  absl::StatusOr<std::vector<TensorDict>> SplitKeysInPlace(const std::vector<KeySet>& sets,
                                                           const SplitKeysOptions& options);

  // Splits each top-level name at `separator` and nests its entry accordingly, so that "a.b"
  // becomes {"a", "b"}. The result shares storage. The InPlace form changes this tensordict instead
  // of returning a new one.
  //
  // Fails with kKeyConflict if an entry would overwrite another or lie under a leaf, with
  // kInvalidValue if the separator is empty, and with kIncompatible if the members of a lazy stack
  // hold different tensor keys.
  absl::StatusOr<TensorDict> UnflattenKeys(std::string_view separator = ".") const;
  absl::Status UnflattenKeysInPlace(std::string_view separator = ".");

  // Moves every leaf to the top level under its names joined with `separator`, so that {"a", "b"}
  // becomes "a.b". Nested tensordicts without leaves are dropped. The result shares storage, except
  // that the leaves of a nested lazy stack are stacked, which copies them. If they cannot be
  // stacked, the whole result is a lazy stack. The InPlace form changes this tensordict, and puts
  // the leaves that were already at the top level first.
  //
  // Fails with kKeyConflict if two leaves would get the same name, and with kIncompatible if the
  // members of a lazy stack hold different tensor keys.
  absl::StatusOr<TensorDict> FlattenKeys(std::string_view separator = ".") const;
  absl::Status FlattenKeysInPlace(std::string_view separator = ".");

  // Calls `edit` on the unflattened, or the flattened, form of this tensordict. If `edit` returns
  // OK, whatever it set or deleted is then applied to this tensordict, under the keys that this one
  // uses. These are Python's `with td.unflatten_keys() as nested:` and its flattened counterpart.
  //
  //   absl::Status status = flat.WithUnflattenedKeys(
  //       [&](TensorDict& nested) { return nested.Set({"next", "reward"}, rewards); });
  //   // `flat` now has the entry "next.reward".
  //
  // Fails with the status of `edit`, or as UnflattenKeys or FlattenKeys does. Writing back fails
  // with kKeyConflict if a new key would overwrite an entry or lie under a leaf, with
  // kVersionConflict if `edit` also changed this tensordict directly, and with kIncompatible if
  // only one of the two forms is a lazy stack.
  absl::Status WithUnflattenedKeys(const Editor& edit, std::string_view separator = ".");
  absl::Status WithFlattenedKeys(const Editor& edit, std::string_view separator = ".");

  // Groups the rows by the value of the entry at `key`, which copies them once. The groups are in
  // the sorted order of their values, and the rows of a group keep their order. Each row whose
  // value holds a NaN is a group of its own, after all the others.
  //
  // Fails with:
  //  - kInvalidValue if there is no batch dimension.
  //  - kKeyNotFound if the key is missing.
  //  - kWrongType if the entry is a tensordict, or holds maps or values that cannot be compared.
  //  - kIncompatible if the entry is complex or jagged, if its rows have no elements, or if its
  //    shape differs between the members of a lazy stack.
  absl::StatusOr<Grouped> GroupBy(const NestedKey& key) const;

  // Returns a dense tensordict in which every jagged tensor, and every tensor of a lazy stack, is
  // padded as by GetPadded, together with the lengths before padding. A lazy stack gives only the
  // keys that all its members have. Batch dimensions in which they differ are padded too: there a
  // non-tensor stack is padded with null, and a shared value is repeated. Fails with kIncompatible
  // if a lazy stack's stack_dim() is not 0, or if an entry cannot be padded.
  absl::StatusOr<Padded> Pad(const PadOptions& options = {}) const;

  // Returns a tensordict whose device() is `device`. Tensors that are already there are shared, and
  // the others are copied. Jagged offsets and non-tensor data stay on the host.
  absl::StatusOr<TensorDict> To(c10::Device device) const;

  // While a tensordict is locked, every call that would change it fails with kLocked. Its tensors
  // can still be written into. A copy inherits the lock, but the tensordicts that methods return
  // are unlocked.
  void Lock() { locked_ = true; }
  void Unlock() { locked_ = false; }
  bool is_locked() const { return locked_; }

 private:
  friend struct Access;
  friend class Groups<TensorDict>;
  struct Node;

  explicit TensorDict(std::shared_ptr<Node> node) : node_(std::move(node)) {}
  TensorDict RowRange(int64_t start, int64_t stop) const;

  std::shared_ptr<Node> node_;  // Copied before a write if it is shared.
  bool locked_ = false;
};

}  // namespace tdserve

#include "tdserve/value.h"  // IWYU pragma: export
