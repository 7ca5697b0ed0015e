// Rendering the values in a tensordict, as opposed to its description.

#include <cmath>

#include <absl/functional/overload.h>
#include <absl/strings/escaping.h>
#include <nlohmann/json.hpp>

#include "client/cli/render.h"
#include "core/base/text.h"
#include "core/model/recast.h"

namespace tdserve::cli {
namespace {

// A value for people gets about one line.
constexpr size_t kMaxValueBytes = 100;

NonTensorValue ToPlain(const at::Tensor& tensor) {
  if (tensor.dim() > 0) {
    NonTensorValue::List list;
    for (const at::Tensor& row : tensor.unbind()) list.push_back(ToPlain(row));
    return list;
  }
  // libtorch cannot unpack 4-bit numbers, so their byte stands for the pair.
  const bool is_packed = tensor.scalar_type() == at::kFloat4_e2m1fn_x2;
  const at::Scalar scalar = (is_packed ? AsBits(tensor) : tensor).item();
  if (scalar.isComplex())
    return NonTensorValue::List{scalar.toComplexDouble().real(), scalar.toComplexDouble().imag()};
  if (scalar.isBoolean()) return scalar.toBool();
  if (scalar.isFloatingPoint()) return scalar.toDouble();
  if (tensor.scalar_type() == at::kUInt64 && !std::in_range<int64_t>(scalar.toUInt64())) {
    return absl::StrCat(scalar.toUInt64());
  }
  return scalar.toLong();
}

// It stops once `text` is longer than will be shown.
void AppendTensor(const at::Tensor& tensor, std::string& text) {
  if (tensor.dim() == 0) {
    const NonTensorValue plain = ToPlain(tensor);
    const auto* number = plain.get_if<double>();
    text += number != nullptr ? absl::StrCat(*number) : plain.ToString();  // Six digits.
    return;
  }
  text += '[';
  for (int64_t i = 0; i < tensor.size(0) && text.size() <= kMaxValueBytes; ++i) {
    if (i > 0) text += ", ";
    AppendTensor(tensor[i], text);
  }
  text += ']';
}

// A leaf as plain data, or the members of a lazy stack or the rows of a jagged tensor as a list.
NonTensorValue ToPlain(const Value& entry) {
  if (const auto* tensor = entry.get_if<at::Tensor>()) return ToPlain(*tensor);
  if (const auto* data = entry.get_if<NonTensor>()) return FoldIntoLists(*data, 0).value()[0];
  NonTensorValue::List list;
  if (const auto* jagged = entry.get_if<JaggedTensor>()) {
    for (int64_t row = 0; row < jagged->size(); ++row) list.push_back(ToPlain((*jagged)[row]));
    return list;
  }
  const auto& td = entry.get<TensorDict>();
  for (const TensorDict& member : td.members()) list.push_back(ToPlain(Value(member)));
  if (td.is_lazy_stack()) return list;
  NonTensorValue::Map map;
  for (const auto& [name, value] : EntriesOf(td).items()) map.emplace_back(name, ToPlain(value));
  return map;
}

void AddLeaves(const Value& entry, std::vector<std::string>& path, Table& table) {
  if (entry.kind() == Kind::kTensorDict) {
    for (const auto& [name, value] : EntriesOf(entry.get<TensorDict>()).items()) {
      path.push_back(name);
      AddLeaves(value, path, table);
      path.pop_back();
    }
    return;
  }
  std::string text;
  if (const auto* tensor = entry.get_if<at::Tensor>()) {
    AppendTensor(*tensor, text);
  } else {
    text = ToPlain(entry).ToString();
  }
  table.push_back(
      {"", path.empty() ? "" : FormatKey(KeyOf(path)), Abbreviate(text, kMaxValueBytes)});
}

}  // namespace

Json ToJson(const NonTensorValue& value) {
  return std::visit(absl::Overload{
                        [](std::monostate) { return Json(); },
                        [&](double number) {
                          return std::isfinite(number) ? Json(number) : Json(value.ToString());
                        },
                        [](const NonTensorValue::Bytes& bytes) {
                          return Json({{"base64", absl::Base64Escape(bytes.data)}});
                        },
                        [](const NonTensorValue::List& list) {
                          Json items = Json::array();
                          for (const NonTensorValue& item : list) items.push_back(ToJson(item));
                          return items;
                        },
                        [](const NonTensorValue::Map& map) {
                          Json items = Json::object();
                          for (const auto& [key, item] : map) items[key] = ToJson(item);
                          return items;
                        },
                        [](const auto& scalar) { return Json(scalar); },
                    },
                    value.variant());
}

absl::StatusOr<std::string> FormatSmallRows(bool as_json, const RemoteTensorDict& view) {
  constexpr int64_t kMaxBytes = int64_t{16} << 20;
  TD_ASSIGN_OR_RETURN(const Description description, view.Describe());
  if (description.info.tensor_bytes > kMaxBytes) {
    return Error(Reason::kLimitExceeded, "that is ", FormatBytes(description.info.tensor_bytes),
                 ", and head reads at most ", FormatBytes(kMaxBytes),
                 "; narrow it with -n, --select or --exclude");
  }
  TD_ASSIGN_OR_RETURN(const TensorDict td, view.Fetch());
  return FormatRows(as_json, td);
}

std::vector<NonTensorValue> GroupValues(const Value& values) {
  if (const auto* data = values.get_if<NonTensor>())
    return {data->values().begin(), data->values().end()};
  return std::get<NonTensorValue::List>(ToPlain(values.get<at::Tensor>()).variant());
}

std::string FormatRows(bool as_json, const TensorDict& td) {
  const bool has_rows = td.batch_dims() > 0 && td.batch_size()[0] != kRagged;
  Json json = Json::array();
  Table table = {{"ROW", "KEY", "VALUE"}};
  std::vector<std::string> path;
  for (int64_t i = 0; i < (has_rows ? td.batch_size()[0] : 1); ++i) {
    const Value row = has_rows ? td.Index(i).value() : td;
    if (as_json) {
      json.push_back(ToJson(ToPlain(row)));
      continue;
    }
    const size_t first = table.size();
    AddLeaves(row, path, table);
    if (has_rows && first < table.size()) table[first][0] = absl::StrCat(i);
  }
  return Output(as_json, json, FormatTable(table));
}

}  // namespace tdserve::cli
