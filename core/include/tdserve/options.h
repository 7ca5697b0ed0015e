#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include <absl/status/statusor.h>

#include "tdserve/entry_info.h"

// Options that TensorDict and RemoteTensorDict share. Those that hold a Value are in value.h.

namespace tdserve {

// Presets for KeysOptions::is_leaf.
constexpr bool DefaultIsLeaf(Kind kind) { return IsTensor(kind); }
constexpr bool IsLeafNonTensor(Kind kind) { return IsTensor(kind) || IsNonTensor(kind); }

struct KeysOptions {
  // Also list the entries of nested tensordicts, each before its parent.
  bool include_nested = false;
  // List only the entries that `is_leaf` accepts. It never stops the descent.
  bool leaves_only = false;
  std::function<bool(Kind)> is_leaf = DefaultIsLeaf;
  // Sort by the names joined with ".", instead of insertion order.
  bool sort = false;
};

struct SelectOptions {
  // Whether a missing key is an error, rather than skipped.
  bool strict = true;
};

enum class PaddingSide : uint8_t { kRight, kLeft };

struct PadOptions {
  PaddingSide side = PaddingSide::kRight;
  // Truncated for integer dtypes; for bool, non-zero is true.
  double value = 0;
};

// How Get returns the tensors of a lazy stack's members, or the rows of a jagged tensor. All but
// the first put the member axis first, whatever the stack's dimension is.
enum class GetAs : uint8_t {
  kStored,               // Members stacked, which needs equal shapes; a jagged tensor as it is.
  kList,                 // Python's as_list.
  kPaddedTensor,         // as_padded_tensor.
  kJaggedTensor,         // as_nested_tensor with layout=torch.jagged.
  kStridedNestedTensor,  // as_nested_tensor with layout=torch.strided.
};

}  // namespace tdserve
