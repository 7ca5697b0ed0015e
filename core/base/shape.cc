#include "core/base/shape.h"

#include <algorithm>
#include <array>

#include "core/base/errors.h"
#include "core/base/limits.h"
#include "core/base/text.h"

namespace tdserve {
namespace {

// Leaves room for 16-byte elements, and for sums of sizes, in an int64.
constexpr int64_t kMaxElements = int64_t{1} << 56;

using Type = c10::ScalarType;
using DtypeRow = std::pair<Type, std::string_view>;
constexpr auto kDtypes = std::to_array<DtypeRow>({
    {Type::Float, "float32"},
    {Type::Long, "int64"},
    {Type::Bool, "bool"},
    {Type::Byte, "uint8"},
    {Type::Char, "int8"},
    {Type::Short, "int16"},
    {Type::Int, "int32"},
    {Type::UInt16, "uint16"},
    {Type::UInt32, "uint32"},
    {Type::UInt64, "uint64"},
    {Type::Half, "float16"},
    {Type::BFloat16, "bfloat16"},
    {Type::Double, "float64"},
    {Type::ComplexHalf, "complex32"},
    {Type::ComplexFloat, "complex64"},
    {Type::ComplexDouble, "complex128"},
    {Type::Float8_e4m3fn, "float8_e4m3fn"},
    {Type::Float8_e4m3fnuz, "float8_e4m3fnuz"},
    {Type::Float8_e5m2, "float8_e5m2"},
    {Type::Float8_e5m2fnuz, "float8_e5m2fnuz"},
    {Type::Float8_e8m0fnu, "float8_e8m0fnu"},
    {Type::Float4_e2m1fn_x2, "float4_e2m1fn_x2"},
});

}  // namespace

absl::StatusOr<int64_t> CountElements(c10::IntArrayRef shape) {
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_rank, std::ssize(shape), "dimensions"));
  int64_t span = 1;  // Zeros count as one, as they do in strides.
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) {
      return Error(Reason::kInvalidValue, "shape ", FormatShape(shape), " has a negative size");
    }
    empty = empty || size == 0;
    if (__builtin_mul_overflow(span, std::max<int64_t>(size, 1), &span) || span > kMaxElements) {
      return Error(Reason::kInvalidValue, "shape ", FormatShape(shape), " overflows");
    }
  }
  return empty ? 0 : span;
}

absl::Status CheckBatchSize(c10::IntArrayRef batch_size) {
  int64_t span = 1;
  for (const int64_t size : batch_size) {
    if (__builtin_mul_overflow(span, std::max<int64_t>(size, 1), &span)) span = INT64_MAX;
  }
  return CheckLimit(&Limits::max_batch_size, span, "elements in a batch");
}

bool StartsWith(c10::IntArrayRef shape, c10::IntArrayRef prefix) {
  return shape.size() >= prefix.size() && shape.slice(0, prefix.size()) == prefix;
}

size_t CountCommonDims(c10::IntArrayRef a, c10::IntArrayRef b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

void MergeShape(Shape& merged, c10::IntArrayRef other) {
  for (size_t dim = 0; dim < merged.size(); ++dim) {
    if (merged.size() != other.size() || merged[dim] != other[dim]) merged[dim] = kRagged;
  }
}

std::string_view DtypeName(c10::ScalarType dtype) {
  const auto* row = std::ranges::find(kDtypes, dtype, &DtypeRow::first);
  return row == kDtypes.end() ? std::string_view() : row->second;
}

std::optional<c10::ScalarType> ParseDtype(std::string_view name) {
  const auto* row = std::ranges::find(kDtypes, name, &DtypeRow::second);
  return row == kDtypes.end() ? std::nullopt : std::optional(row->first);
}

}  // namespace tdserve
