#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "core/base/errors.h"
#include "core/memory/memory.h"
#include "tdserve/tensor_dict.h"

// The insides of the public types, for the operations and the codec.

namespace tdserve {

// What is left of a NestedKey during a descent.
using Path = absl::Span<const std::string>;

inline NestedKey KeyOf(Path path) { return NestedKey(std::vector(path.begin(), path.end())); }

// An insertion-ordered map in which lookup, insertion and removal take constant time.
class EntryMap {
 public:
  struct Item {
    std::string name;
    Value value;  // None marks a removed item.
  };

  // About the host memory that an item takes, with its tensor's header; a jagged one has two.
  static int64_t WeightOf(std::string_view name, bool is_jagged = false);

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  // Values may be changed through the second, but not to none.
  auto items() const { return items_ | std::views::filter(IsPresent); }
  auto items() { return items_ | std::views::filter(IsPresent); }

  // Null if absent.
  const Value* Find(std::string_view name) const;
  Value* Find(std::string_view name);

  void Reserve(size_t size) { items_.reserve(size); }

  // Replaces in place, or adds last.
  void Put(std::string_view name, Value value);

  // Removes and returns the value; none if absent.
  Value Take(std::string_view name);

 private:
  static bool IsPresent(const Item& item) { return !item.value.is_none(); }
  size_t PositionOf(std::string_view name) const;
  void Reindex();

  std::vector<Item> items_;
  absl::flat_hash_map<std::string, size_t> positions_;  // Unused while there are few items.
  size_t size_ = 0;
  MetadataCharge charge_;
};

// A fact about a node that is worked out when it is first needed, by any thread. A copy of the node
// is about to be changed, and so does not inherit it.
class CachedFact {
 public:
  CachedFact() = default;
  CachedFact(const CachedFact&) {}
  CachedFact& operator=(const CachedFact&) {  // NOLINT(bugprone-unhandled-self-assignment)
    Forget();
    return *this;
  }

  void Forget() { state_.store(kUnknown, std::memory_order_relaxed); }

  template <typename WorkOut>
  bool Get(const WorkOut& work_out) const {
    if (state_ == kUnknown) state_ = work_out() ? kTrue : kFalse;
    return state_ == kTrue;
  }

 private:
  enum State : uint8_t { kUnknown, kFalse, kTrue };
  mutable std::atomic<State> state_ = kUnknown;
};

struct TensorDict::Node {
  Shape batch_size;
  std::optional<c10::Device> device;

  // A dense tensordict.
  DimNames names;  // Empty if no dimension is named.
  EntryMap entries;

  // A lazy stack.
  bool lazy = false;
  int64_t stack_dim = 0;
  std::optional<std::string> stack_dim_name;
  std::vector<TensorDict> members;
  CachedFact members_are_alike;  // See MembersAreAlike.

  MetadataCharge charge;  // For the members and the dimension names.
};

struct Access {
  using Node = TensorDict::Node;

  static const Node& Read(const TensorDict& td) { return *td.node_; }
  static Node& Write(TensorDict& td);
  static TensorDict Make(Node node);
  static bool Identical(const TensorDict& a, const TensorDict& b) { return a.node_ == b.node_; }
};
using Node = Access::Node;

inline const EntryMap& EntriesOf(const TensorDict& td) { return Access::Read(td).entries; }

struct NonTensorAccess {
  // The values of `source` from `first` on, without copying: one if `batch_size` is empty or
  // `is_stack` is false, otherwise one per element.
  static NonTensor Part(const NonTensor& source, int64_t first, Shape batch_size, bool is_stack);

  // Copies each element of `source` to the whole stack `target`, from `first` on, where nobody
  // reads.
  static void Overwrite(const NonTensor& target, int64_t first, const NonTensor& source);
};

// kLimitExceeded if a value inside this many lists and maps could not be sent or saved.
absl::Status CheckNonTensorLevel(int64_t level);

// Whether both are shared non-tensor data with the very same value. Unlike for ==, a NaN is itself.
bool IsOneSharedValue(const Value& a, const Value& b);

// As CountElements, and kLimitExceeded past max_non_tensor_values or kOutOfMemory without room
// for that many.
absl::StatusOr<int64_t> CountNonTensorValues(c10::IntArrayRef batch_size);

// About the bytes that copies of `count` elements of `data`, from `first` on, would take. A double,
// because one shared value may stand for any number of elements.
double CopiedBytes(const NonTensor& data, int64_t first, int64_t count);

struct JaggedAccess {
  // Unchecked. `packed` has the ragged dimension first.
  static JaggedTensor Make(at::Tensor packed, at::Tensor offsets, int64_t ragged_dim);
  static const at::Tensor& Packed(const JaggedTensor& jagged) { return jagged.packed_; }
};

// kIncompatible unless `offsets` rises from 0 to `total`.
absl::Status CheckOffsets(c10::IntArrayRef offsets, int64_t total);

// kWrongType unless `tensor` is a dense tensor, with data, of an ordinary dtype.
absl::Status CheckTensor(const at::Tensor& tensor);

// kWrongType for any other kind.
absl::StatusOr<TensorDict> AsTensorDict(const Value& value);

// A tensor's shape, or the batch size of any other entry.
Shape ShapeOf(const Value& entry);

// The tensor, or a jagged tensor's values with the ragged dimension first.
const at::Tensor& DataOf(const Value& entry);

// A tensor or a jagged tensor with other such data, which has the same shape.
Value WithData(const Value& entry, at::Tensor data);

// The size of all the tensors in `td`, whether or not they share storage.
int64_t TensorBytes(const TensorDict& td);

// The memory of the non-tensor values in `td`.
int64_t NonTensorBytes(const TensorDict& td);

// With those of nested tensordicts and of members, and with `td` itself.
int64_t CountEntries(const TensorDict& td);

// `td` with nodes of its own, which are charged to the current budget. It shares the leaves' data.
TensorDict WithOwnNodes(const TensorDict& td);

// `td`'s node without its entries or members.
Node HeaderOf(const TensorDict& td);

// `td` without entries; a lazy stack keeps its members, emptied.
TensorDict EmptyLike(const TensorDict& td);

// A lazy stack like `model` with other members, at least one, whose batch ranks agree.
TensorDict Restack(const TensorDict& model, std::vector<TensorDict> members, int64_t stack_dim);

// The lazy stack of `change(member)` for each member of `stack`.
template <typename Change>
absl::StatusOr<TensorDict> MapMembers(const TensorDict& stack, const Change& change) {
  if (stack.members().empty()) return Access::Make(HeaderOf(stack));
  std::vector<TensorDict> members;
  members.reserve(stack.members().size());
  for (const TensorDict& member : stack.members()) {
    TD_ASSIGN_OR_RETURN(members.emplace_back(), absl::StatusOr<TensorDict>(change(member)));
  }
  return Restack(stack, std::move(members), stack.stack_dim());
}

// TensorDict::Set without the lock check and the key in the message.
absl::Status SetEntry(TensorDict& td, Path path, Value value);

// Removes the entry from `td`, and from each member that has it of any lazy stack on the way.
void EraseEntry(TensorDict& td, Path path);

absl::Status LockedError();
absl::Status CheckUnlocked(const TensorDict& td);
absl::Status CheckName(std::string_view name);
absl::Status CheckKey(const NestedKey& key);
absl::Status CheckDepth(size_t levels);

// Levels of nesting and stacking inside `td`, itself included.
size_t DepthOf(const TensorDict& td);

}  // namespace tdserve
