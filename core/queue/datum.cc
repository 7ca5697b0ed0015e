#include "core/queue/datum.h"

#include <cmath>
#include <optional>

#include "core/base/text.h"

namespace tdserve {
namespace {

// A long double holds every int64 and every double exactly.
std::optional<long double> NumberOf(const Datum& datum) {
  if (const auto* integer = std::get_if<int64_t>(&datum)) return *integer;
  if (const auto* number = std::get_if<double>(&datum)) return *number;
  return std::nullopt;
}

}  // namespace

Datum DatumOf(double number) {
  if (std::isnan(number)) return NoDatum::kOpaque;
  if (number == std::trunc(number) && number >= -0x1p63 && number < 0x1p63)
    return static_cast<int64_t>(number);
  return number;
}

Datum DatumOf(const NonTensorValue& value) {
  if (const auto* text = value.get_if<std::string>()) return *text;
  if (const auto* integer = value.get_if<int64_t>()) return *integer;
  if (const auto* number = value.get_if<double>()) return DatumOf(*number);
  if (const auto* flag = value.get_if<bool>()) return static_cast<int64_t>(*flag);
  return NoDatum::kOpaque;
}

std::vector<Datum> DatumsOf(const RowKeys& keys) {
  return std::visit([](const auto& list) { return std::vector<Datum>(list.begin(), list.end()); },
                    keys);
}

std::partial_ordering Compare(const Datum& a, const Datum& b) {
  const auto* text = std::get_if<std::string>(&a);
  const auto* other_text = std::get_if<std::string>(&b);
  if (text != nullptr && other_text != nullptr) return *text <=> *other_text;
  const std::optional<long double> number = NumberOf(a);
  const std::optional<long double> other_number = NumberOf(b);
  return number && other_number ? *number <=> *other_number : std::partial_ordering::unordered;
}

std::string Format(const Datum& datum) {
  if (const auto* text = std::get_if<std::string>(&datum)) return Quote(*text);
  if (const auto* integer = std::get_if<int64_t>(&datum)) return std::to_string(*integer);
  if (const auto* number = std::get_if<double>(&datum)) return NonTensorValue(*number).ToString();
  return "a value that is no number or string";
}

}  // namespace tdserve
