#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "tdserve/queue_types.h"

namespace tdserve {

enum class NoDatum : uint8_t {
  kMissing,  // The row does not have the column yet.
  kOpaque,   // It has something that cannot be compared, such as null, NaN or a list.
};

// What a queue knows on the host about one cell, for keys, groups and conditions. A bool or a whole
// number is always the int64, so equal numbers are equal Datums.
using Datum = std::variant<NoDatum, int64_t, double, std::string>;

Datum DatumOf(double number);
Datum DatumOf(const NonTensorValue& value);
std::vector<Datum> DatumsOf(const RowKeys& keys);

inline bool IsMissing(const Datum& datum) { return datum == Datum(NoDatum::kMissing); }

// Numbers by value and strings by their bytes. Anything else is unordered.
std::partial_ordering Compare(const Datum& a, const Datum& b);

// For a message.
std::string Format(const Datum& datum);

}  // namespace tdserve
