#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "tdserve/entry_info.h"
#include "tdserve/nested_key.h"

// Options that TensorDict and RemoteTensorDict share. Those that hold a Value are in value.h.

namespace tdserve {

// Choices for KeysOptions::is_leaf. The first accepts tensors and jagged tensors. The second also
// accepts non-tensor data, like Python's is_leaf_nontensor.
constexpr bool DefaultIsLeaf(Kind kind) { return IsTensor(kind); }
constexpr bool IsLeafNonTensor(Kind kind) { return IsTensor(kind) || IsNonTensor(kind); }

// Which keys Keys lists, and in what order.
struct KeysOptions {
  // Whether to list the entries of nested tensordicts too. Each comes before its parent.
  bool include_nested = false;
  // Whether to list only the entries that `is_leaf` accepts.
  bool leaves_only = false;
  // Used only with `leaves_only`. It filters the list and does not affect the search:
  // `include_nested` still enters a tensordict that this accepts as a leaf.
  std::function<bool(Kind)> is_leaf = DefaultIsLeaf;
  // Whether to sort the keys by their names joined with ".". Otherwise they are in insertion order.
  bool sort = false;
};

struct SelectOptions {
  // If true, a missing key fails with kKeyNotFound. If false, it is skipped.
  bool strict = true;
};

struct RenameOptions {
  // If true, an entry at the new key fails the call with kKeyConflict. If false, it is replaced.
  bool safe = false;
};

// Where the padding goes, in every padded dimension: kRight is after the data, and kLeft before it.
enum class PaddingSide : uint8_t { kRight, kLeft };

// How tensors of different sizes are padded to one shape.
struct PadOptions {
  PaddingSide side = PaddingSide::kRight;
  // The value to pad with. It is truncated for integer dtypes, and for bool any non-zero value is
  // true. A value that the dtype cannot hold fails with kIncompatible.
  double value = 0;
  // Other values for some entries, such as {{"input_ids", 50256}}. A key may name a tensordict, for
  // all that is under it, and the longest that fits counts. A missing one fails with kKeyNotFound.
  std::vector<std::pair<NestedKey, double>> by_key;
};

// For Narrow: the tensor at `key` keeps `length` positions of its dimension `dim`, from `start` on.
// A negative `dim` or `start` counts from the end.
struct NarrowRange {
  NestedKey key;
  int64_t dim = 0;
  int64_t start = 0;
  int64_t length = 0;
};

// The form in which Get returns the tensors of a lazy stack's members, or the rows of a jagged
// tensor. In every form but kStored the members are the first dimension, whatever stack_dim() is.
// Members that do not meet a form's requirements fail with kIncompatible.
enum class GetAs : uint8_t {
  // The members' tensors stacked along stack_dim(), with their dtypes promoted. Their shapes must
  // be equal. A jagged tensor is returned as it is.
  kStored,
  // A Value::List with one item per member or row. Python's as_list.
  kList,
  // One tensor, with each dimension padded to its largest size. The members must have one dtype and
  // one rank. Python's as_padded_tensor.
  kPaddedTensor,
  // A JaggedTensor, with the requirements of JaggedTensor::FromRows. Python's as_nested_tensor with
  // layout=torch.jagged.
  kJaggedTensor,
  // A StridedNestedTensor. The members must have one dtype and one rank. Python's as_nested_tensor
  // with layout=torch.strided.
  kStridedNestedTensor,
};

}  // namespace tdserve
