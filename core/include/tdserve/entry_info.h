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

// Sizes, outermost first.
using Shape = std::vector<int64_t>;

// The size of a dimension in which rows or members differ.
inline constexpr int64_t kRagged = -1;

// One optional name per batch dimension.
using DimNames = std::vector<std::optional<std::string>>;

// What a Value holds. The first six can be entries of a TensorDict; the rest come only from Get.
enum class Kind : uint8_t {
  kTensor,
  kJaggedTensor,
  kNonTensorData,   // One value for the whole batch.
  kNonTensorStack,  // One value per element.
  kTensorDict,
  kLazyStack,
  kNone,
  kList,
  kStridedNestedTensor,
};

// A phrase for messages, such as "lazy stack".
std::string_view KindName(Kind kind);

constexpr bool IsTensor(Kind kind) { return kind == Kind::kTensor || kind == Kind::kJaggedTensor; }
constexpr bool IsNonTensor(Kind kind) {
  return kind == Kind::kNonTensorData || kind == Kind::kNonTensorStack;
}
constexpr bool IsTensorDict(Kind kind) {
  return kind == Kind::kTensorDict || kind == Kind::kLazyStack;
}

// An entry without its data. Under a lazy stack it describes the members' entries as stacked.
struct EntryInfo {
  NestedKey key;
  Kind kind = Kind::kNone;
  Shape shape;  // The batch size, for entries other than tensors. May hold kRagged.
  c10::ScalarType dtype = c10::ScalarType::Undefined;  // Tensors only.
  c10::Device device = c10::kCPU;                      // Tensors only.
};

}  // namespace tdserve
