#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include "tdserve/nested_key.h"

namespace tdserve {

// The size of each dimension, outermost first.
using Shape = std::vector<int64_t>;

// Stands in a Shape for a dimension that has no single size, because the rows of a jagged tensor or
// the members of a lazy stack differ in it.
inline constexpr int64_t kRagged = -1;

// One optional name per batch dimension.
using DimNames = std::vector<std::optional<std::string>>;

// What a Value holds. The first six kinds can be entries of a TensorDict. The last three cannot,
// and appear only as results of Get.
enum class Kind : uint8_t {
  kTensor,
  kJaggedTensor,         // Rows that differ in the size of one dimension.
  kNonTensorData,        // A NonTensor with one value for the whole batch.
  kNonTensorStack,       // A NonTensor with one value per element of the batch.
  kTensorDict,           // A dense TensorDict, which holds its entries itself.
  kLazyStack,            // A TensorDict whose entries are held by its members.
  kNone,                 // No value: the key was missing.
  kList,                 // A Value::List, from GetAs::kList.
  kStridedNestedTensor,  // From GetAs::kStridedNestedTensor.
};

// Returns the kind's name for use in messages, such as "lazy stack".
std::string_view KindName(Kind kind);

// Every entry belongs to exactly one of these three families.
constexpr bool IsTensor(Kind kind) { return kind == Kind::kTensor || kind == Kind::kJaggedTensor; }
constexpr bool IsNonTensor(Kind kind) {
  return kind == Kind::kNonTensorData || kind == Kind::kNonTensorStack;
}
constexpr bool IsTensorDict(Kind kind) {
  return kind == Kind::kTensorDict || kind == Kind::kLazyStack;
}

// Describes one entry of a tensordict, without its data. An entry under a lazy stack is described
// as if the members' entries had been stacked: its shape includes the stack's dimension, and its
// dtype is the promotion of the members' dtypes.
struct EntryInfo {
  NestedKey key;  // The full path from the tensordict that was described.
  Kind kind = Kind::kNone;
  // A tensor's shape, or the batch size of any other entry. May hold kRagged.
  Shape shape;
  // The dtype and the device are meaningful only for tensors and jagged tensors.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  c10::Device device = c10::kCPU;
};

}  // namespace tdserve
