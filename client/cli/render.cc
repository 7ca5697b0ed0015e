#include "client/cli/render.h"

#include <algorithm>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "core/base/shape.h"
#include "core/base/text.h"

namespace tdserve::cli {
namespace {

// The protocol's name in lower case, such as "lazy_stack", which scripts can rely on.
std::string_view KindToken(Kind kind) {
  constexpr std::array<std::string_view, 6> kTokens = {
      "tensor", "jagged_tensor", "non_tensor_data", "non_tensor_stack", "tensordict", "lazy_stack"};
  return kTokens.at(static_cast<size_t>(kind));
}

size_t CountCharacters(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
}

std::string FormatBatch(const TensorDictInfo& info) {
  std::vector<std::string> dims;
  for (size_t dim = 0; dim < info.batch_size.size(); ++dim) {
    const std::optional<std::string>& name = info.dim_names.at(dim);
    dims.push_back(
        absl::StrCat(name ? Escape(*name) + "=" : "",
                     info.batch_size[dim] == kRagged ? "*" : absl::StrCat(info.batch_size[dim])));
  }
  return absl::StrCat("[", absl::StrJoin(dims, ", "), "]");
}

}  // namespace

absl::StatusOr<NestedKey> ParseKey(const std::string& text) {
  if (!text.starts_with('[')) return NestedKey(std::vector<std::string>(absl::StrSplit(text, '/')));
  try {
    return NestedKey(Json::parse(text).get<std::vector<std::string>>());
  } catch (const Json::exception&) {
    return Error(Reason::kInvalidValue, "key ", Quote(text),
                 " starts with [ but is not a JSON array of strings");
  }
}

std::string FormatKey(const NestedKey& key) {
  std::string joined = key.Join("/");
  const bool has_slash = std::ranges::count(joined, '/') + 1 != std::ssize(key.parts());
  if (!has_slash && !joined.empty() && !joined.starts_with('[') && Escape(joined) == joined)
    return joined;
  return Json(key.parts()).dump(-1, ' ', /*ensure_ascii=*/true);
}

std::string Output(bool as_json, const Json& json, std::string text) {
  if (!as_json) return text;
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

std::string FormatTable(const Table& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], CountCharacters(row[i]));
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text += row[i];
      if (i + 1 < row.size()) text.append(widths[i] - CountCharacters(row[i]) + 2, ' ');
    }
    text += '\n';
  }
  return text;
}

std::string FormatSizes(const Shape& shape) {
  return absl::StrReplaceAll(FormatShape(shape), {{"-1", "*"}});
}

std::string FormatType(const EntryInfo& entry) {
  if (entry.kind == Kind::kTensor) return std::string(DtypeName(entry.dtype));
  if (entry.kind == Kind::kJaggedTensor) return absl::StrCat("jagged ", DtypeName(entry.dtype));
  return std::string(KindName(entry.kind));
}

std::string FormatTree(const Description& description) {
  const auto& [info, entries] = description;
  // Going backwards shows, for each depth, whether a later sibling follows.
  std::vector<std::vector<std::string>> rows(entries.size());
  std::vector<bool> continues;
  for (size_t i = entries.size(); i-- > 0;) {
    const EntryInfo& entry = entries[i];
    continues.resize(entry.key.size());
    std::string label;
    for (size_t depth = 0; depth + 1 < continues.size(); ++depth)
      label += continues[depth] ? "│  " : "   ";
    label += continues.back() ? "├─ " : "└─ ";
    continues.back() = true;
    const std::string& name = entry.key.parts().back();
    label += name.empty() ? "\"\"" : Escape(name);
    rows[i] = {label, FormatType(entry), FormatSizes(entry.shape)};
  }
  std::string notes = info.is_locked ? ", locked" : "";
  if (!info.is_durable) notes += ", not durable";
  if (info.max_rows) absl::StrAppend(&notes, ", keeps at most ", *info.max_rows, " rows");
  if (info.expires_in != absl::InfiniteDuration())
    absl::StrAppend(&notes, ", expires in ", FormatExpiry(info));
  return absl::StrFormat("%s: %s %s, %s on %s, version %d%s\n%s", Escape(info.name),
                         info.is_lazy_stack ? "lazy stack" : "tensordict", FormatBatch(info),
                         FormatBytes(info.tensor_bytes), Escape(info.device), info.version, notes,
                         FormatTable(rows));
}

std::string FormatExpiry(const TensorDictInfo& info) {
  if (info.expires_in == absl::InfiniteDuration()) return "-";
  return absl::FormatDuration(absl::Ceil(info.expires_in, absl::Seconds(1)));
}

Json ToJson(const TensorDictInfo& info) {
  Json names = Json::array();
  for (const auto& name : info.dim_names) names.push_back(name ? Json(*name) : Json());
  const bool expires = info.expires_in != absl::InfiniteDuration();
  return {{"name", info.name},
          {"server", info.server},
          {"version", info.version},
          {"kind", info.is_queue    ? "queue"
                   : info.is_replay ? "replay"
                   : info.is_weights
                       ? "weights"
                       : KindToken(info.is_lazy_stack ? Kind::kLazyStack : Kind::kTensorDict)},
          {"batch_size", info.batch_size},
          {"dim_names", names},
          {"device", info.device},
          {"tensor_bytes", info.tensor_bytes},
          {"locked", info.is_locked},
          {"durable", info.is_durable},
          {"max_rows", info.max_rows ? Json(*info.max_rows) : Json()},
          {"expires_in_ms", expires ? Json(absl::ToInt64Milliseconds(info.expires_in)) : Json()}};
}

Json ToJson(const ReplayCounts& counts) {
  const ReplaySettings& settings = counts.settings;
  return {{"alpha", settings.alpha},
          {"episode", settings.episode ? Json(settings.episode->parts()) : Json()},
          {"min_rows", settings.min_rows},
          {"samples_per_insert",
           settings.samples_per_insert ? Json(*settings.samples_per_insert) : Json()},
          {"slack", settings.slack},
          {"inserted", counts.inserted},
          {"sampled", counts.sampled},
          {"episodes", counts.episodes},
          {"max_priority", counts.max_priority},
          {"waiting_appends", counts.waiting_appends},
          {"waiting_samples", counts.waiting_samples}};
}

std::string FormatReplay(const ReplayCounts& counts) {
  const ReplaySettings& settings = counts.settings;
  Table table = {{"replay", absl::StrCat("alpha ", settings.alpha, ", largest priority ",
                                         counts.max_priority)},
                 {"rows", absl::StrCat(counts.inserted, " appended, ", counts.sampled, " drawn")},
                 {"limiter", absl::StrCat("min_rows ", settings.min_rows)},
                 {"waiting", absl::StrCat(counts.waiting_appends, " appends, ",
                                          counts.waiting_samples, " samples")}};
  if (settings.samples_per_insert)
    absl::StrAppend(&table[2][1], ", ", *settings.samples_per_insert, " samples per insert, slack ",
                    settings.slack);
  if (settings.episode)
    table.push_back(
        {"episodes", absl::StrCat(counts.episodes, " by ", FormatKey(*settings.episode))});
  return "\n" + FormatTable(table);
}

Json ToJson(const EntryInfo& entry) {
  return {{"key", entry.key.parts()},
          {"kind", KindToken(entry.kind)},
          {"shape", entry.shape},
          {"dtype", IsTensor(entry.kind) ? Json(DtypeName(entry.dtype)) : Json()}};
}

}  // namespace tdserve::cli
