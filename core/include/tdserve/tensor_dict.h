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

// These hold a TensorDict themselves, and are defined in value.h, which is included below.
class KeysView;
class Value;
struct GetOptions;
struct Grouped;
struct Padded;
struct SplitKeysOptions;

struct TensorDictOptions {
  // Empty, or one per batch dimension.
  DimNames names;
  // If set, every tensor is moved there as it is added.
  std::optional<c10::Device> device;
};

// An insertion-ordered map from names to tensors, jagged tensors, non-tensor data and other
// tensordicts, all of whose shapes start with its batch size; or a lazy stack of such maps.
//
//   auto td = TensorDict::FromEntries({{"reward", rewards}, {{"next", "obs"}, pixels}}, {256});
//   auto parts = td->SplitKeys({KeySet::Keys({"reward"})});
//
// A TensorDict is a value. Copying is cheap, and changing the keys of a copy never affects the
// original, but both refer to the same tensors. Like a standard container, it may be read from many
// threads, or written from one. A call that fails changes nothing. Comments name failures by their
// Reason; any call that allocates may also fail with kOutOfMemory, and any change with kLocked.
class TensorDict {
 public:
  using Editor = std::function<absl::Status(TensorDict&)>;

  // No entries and no batch dimensions.
  TensorDict();

  // kInvalidValue for a negative size, or names that repeat or are not one per dimension.
  static absl::StatusOr<TensorDict> Create(Shape batch_size, TensorDictOptions options = {});

  // Create, then Set for each entry.
  static absl::StatusOr<TensorDict> FromEntries(
      const std::vector<std::pair<NestedKey, Value>>& entries, Shape batch_size = {},
      TensorDictOptions options = {});

  // Stacks `members` without copying. They may differ in keys, shapes and batch sizes; the stack
  // shows the keys that all have. kIncompatible if there are none or their batch ranks differ.
  static absl::StatusOr<TensorDict> LazyStack(std::vector<TensorDict> members,
                                              int64_t stack_dim = 0);

  // Holds kRagged where the members of a lazy stack differ.
  const Shape& batch_size() const;
  int64_t batch_dims() const;
  DimNames names() const;
  std::optional<c10::Device> device() const;

  bool is_lazy_stack() const;
  int64_t stack_dim() const;
  absl::Span<const TensorDict> members() const;

  // A view of the keys that follows later changes. It must not outlive a TensorDict variable that
  // it was taken from; taken from a temporary, it owns its content.
  KeysView Keys(KeysOptions options = {}) const&;
  KeysView Keys(KeysOptions options = {}) &&;

  // Every entry at every depth, each tensordict before its entries.
  std::vector<EntryInfo> Describe() const;

  // Returns the entry, sharing its storage unless members are stacked or padded. A missing key
  // gives the default, or none. kInvalidValue for a path through a tensor when there is no
  // default; kIncompatible if members cannot take the form asked for.
  absl::StatusOr<Value> Get(const NestedKey& key) const;
  absl::StatusOr<Value> Get(const NestedKey& key, const GetOptions& options) const;

  // As Get, but kKeyNotFound if absent and kWrongType for another kind of entry.
  absl::StatusOr<at::Tensor> GetTensor(const NestedKey& key) const;
  absl::StatusOr<at::Tensor> GetPadded(const NestedKey& key, PadOptions options = {}) const;
  absl::StatusOr<JaggedTensor> GetJagged(const NestedKey& key) const;
  absl::StatusOr<NonTensor> GetNonTensor(const NestedKey& key) const;
  absl::StatusOr<TensorDict> At(const NestedKey& key) const;

  // Adds the entry last or replaces it in its place, sharing its storage and creating missing
  // parents. kIncompatible if its shape or names do not fit; kKeyConflict beneath a leaf.
  absl::Status Set(const NestedKey& key, Value value);

  // Sets every entry of `other`, merging nested tensordicts.
  absl::Status Update(const TensorDict& other);

  // kKeyNotFound if absent; kInvalidValue for a path through a tensor.
  absl::Status Delete(const NestedKey& key);

  // Only, or all but, these entries, sharing their storage. Select lists them in the order given.
  absl::StatusOr<TensorDict> Select(const std::vector<NestedKey>& keys,
                                    SelectOptions options = {}) const;
  absl::StatusOr<TensorDict> Exclude(const std::vector<NestedKey>& keys) const;

  // Picks rows. An integer or a slice shares storage; a list or a mask gathers. kIndexOutOfRange
  // for a bad row or mask length, kInvalidValue for a step below 1, kIncompatible without a batch
  // dimension.
  absl::StatusOr<TensorDict> Index(const RowIndex& index) const;

  // One part per set and a last with the remainder, all sharing storage. Each set sees what earlier
  // sets left. kKeyNotFound for a missing key under `strict`.
  absl::StatusOr<std::vector<TensorDict>> SplitKeys(const std::vector<KeySet>& sets) const;
  absl::StatusOr<std::vector<TensorDict>> SplitKeys(const std::vector<KeySet>& sets,
                                                    const SplitKeysOptions& options) const;

  // As SplitKeys, and this becomes the remainder.
  absl::StatusOr<std::vector<TensorDict>> SplitKeysInPlace(const std::vector<KeySet>& sets);
  absl::StatusOr<std::vector<TensorDict>> SplitKeysInPlace(const std::vector<KeySet>& sets,
                                                           const SplitKeysOptions& options);

  // Moves the top-level entry "a.b" to {"a", "b"}, sharing storage. kKeyConflict if that would
  // overwrite an entry; kIncompatible if the members of a lazy stack hold different tensor keys.
  absl::StatusOr<TensorDict> UnflattenKeys(std::string_view separator = ".") const;
  absl::Status UnflattenKeysInPlace(std::string_view separator = ".");

  // The reverse. Drops empty tensordicts.
  absl::StatusOr<TensorDict> FlattenKeys(std::string_view separator = ".") const;
  absl::Status FlattenKeysInPlace(std::string_view separator = ".");

  // Calls `edit` on the unflattened or flattened form and, if it succeeds, writes back what it set
  // and deleted.
  absl::Status WithUnflattenedKeys(const Editor& edit, std::string_view separator = ".");
  absl::Status WithFlattenedKeys(const Editor& edit, std::string_view separator = ".");

  // Groups the rows by the sorted distinct values of an entry, gathering once. kInvalidValue
  // without a batch dimension; kKeyNotFound; kWrongType for a tensordict or unsortable values;
  // kIncompatible for a complex, zero-width or ragged entry.
  absl::StatusOr<Grouped> GroupBy(const NestedKey& key) const;

  // Makes everything dense by padding jagged tensors and the members of lazy stacks, which must be
  // stacked along their first dimension.
  absl::StatusOr<Padded> Pad(PadOptions options = {}) const;

  // Copies the tensors that lie elsewhere to `device`.
  absl::StatusOr<TensorDict> To(c10::Device device) const;

  // While locked, every change fails. What other calls return is unlocked.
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
