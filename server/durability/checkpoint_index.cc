#include "server/durability/checkpoint_index.h"

#include "core/base/text.h"
#include "proto/files/checksum.h"
#include "proto/files/json.h"

namespace tdserve {
namespace {

using Json = nlohmann::json;

// Version 2 adds queues and replay buffers, and version 3 the write-ahead log. An index is written
// in the lowest that can hold it, so that older releases can open it if they would lose nothing.
constexpr int kFormatVersion = 3;

Json ToJson(const CheckpointIndex::Queue& queue) {
  const auto part = [](const CheckpointIndex::Part& own) {
    return Json({{"file", own.file}, {"checksum", own.seal}});
  };
  Json json = {{"version", queue.version},
               {"key", queue.settings.key.parts()},
               {"consumers", queue.settings.consumers},
               {"max_deliveries", queue.settings.max_deliveries},
               {"finished", queue.is_finished},
               {"state", part(queue.state)},
               {"cells", Json::array()}};
  if (queue.settings.max_rows) json["max_rows"] = *queue.settings.max_rows;
  for (const CheckpointIndex::Part& cells : queue.cells) json["cells"].push_back(part(cells));
  return json;
}

// JSON of the wrong form makes it throw.
CheckpointIndex::Queue QueueFrom(const Json& json) {
  const auto part = [](const Json& own) {
    return CheckpointIndex::Part{own.at("file"), own.at("checksum")};
  };
  CheckpointIndex::Queue queue{
      .version = json.at("version"),
      .settings = {.key = NestedKey(json.at("key").get<std::vector<std::string>>()),
                   .consumers = json.at("consumers"),
                   .max_deliveries = json.at("max_deliveries")},
      .is_finished = json.at("finished"),
      .state = part(json.at("state"))};
  if (json.contains("max_rows")) queue.settings.max_rows = json.at("max_rows").get<int64_t>();
  for (const Json& cells : json.at("cells")) queue.cells.push_back(part(cells));
  return queue;
}

Json ToJson(const CheckpointIndex::Replay& replay) {
  const ReplaySettings& settings = replay.settings;
  Json json = {{"alpha", settings.alpha},
               {"min_rows", settings.min_rows},
               {"slack", settings.slack},
               {"file", replay.state.file},
               {"checksum", replay.state.seal}};
  if (settings.episode) json["episode"] = settings.episode->parts();
  if (settings.samples_per_insert) json["samples_per_insert"] = *settings.samples_per_insert;
  return json;
}

// JSON of the wrong form makes it throw.
CheckpointIndex::Replay ReplayFrom(const Json& json, int64_t max_rows) {
  ReplaySettings settings{.max_rows = max_rows,
                          .alpha = json.at("alpha"),
                          .min_rows = json.at("min_rows"),
                          .slack = json.at("slack")};
  if (json.contains("episode"))
    settings.episode = NestedKey(json.at("episode").get<std::vector<std::string>>());
  if (json.contains("samples_per_insert"))
    settings.samples_per_insert = json.at("samples_per_insert").get<double>();
  return {std::move(settings), {json.at("file"), json.at("checksum")}};
}

Json ToJson(const CheckpointIndex::Name& name) {
  Json json = {{"version", name.version},
               {"locked", name.locked},
               {"on_host", name.on_host},
               {"first_row_id", name.ids.first}};
  if (name.ids.min_next > 0) json["min_next_row_id"] = name.ids.min_next;
  for (const RowIds::Earlier& range : name.ids.earlier) {
    json["earlier_row_ids"].push_back(
        {{"first", range.first}, {"count", range.count}, {"first_now", range.first_now}});
  }
  if (name.max_rows) json["max_rows"] = *name.max_rows;
  if (name.replay) json["replay"] = ToJson(*name.replay);
  if (!name.metadata.empty()) json["metadata"] = name.metadata;
  if (name.expires != absl::InfiniteFuture())
    json["expires_unix_us"] = absl::ToUnixMicros(name.expires);
  for (const CheckpointIndex::Part& part : name.parts)
    json["parts"].push_back(
        {{"file", part.file}, {"checksum", part.seal}, {"dropped_rows", part.dropped_rows}});
  return json;
}

// JSON of the wrong form makes it throw.
absl::StatusOr<CheckpointIndex::Name> NameFrom(const Json& json) {
  CheckpointIndex::Name name{.version = json.at("version"),
                             .locked = json.at("locked"),
                             .on_host = json.at("on_host"),
                             .ids = {.first = json.at("first_row_id"),
                                     .min_next = json.value("min_next_row_id", int64_t{0})}};
  for (const Json& range : json.value("earlier_row_ids", Json::array()))
    name.ids.earlier.push_back({range.at("first"), range.at("count"), range.at("first_now")});
  if (json.contains("max_rows")) name.max_rows = json.at("max_rows").get<int64_t>();
  if (json.contains("replay")) name.replay = ReplayFrom(json.at("replay"), json.at("max_rows"));
  name.metadata = json.value("metadata", name.metadata);
  if (json.contains("expires_unix_us"))
    name.expires = absl::FromUnixMicros(json.at("expires_unix_us"));
  for (const Json& part : json.at("parts")) {
    name.parts.push_back({part.at("file"), part.at("checksum"), part.at("dropped_rows")});
    if (name.parts.back().dropped_rows < 0) return Malformed("it is damaged: a count is negative");
  }
  if (name.parts.empty()) return Malformed("it is damaged: a name has no parts");
  return name;
}

}  // namespace

std::string CheckpointIndex::Serialize() const {
  Json content = {{"last_version", last_version},
                  {"saved_unix_us", absl::ToUnixMicros(saved_at)},
                  {"highest_row_id", highest_row_id},
                  {"may_lack_writes", may_lack_writes},
                  {"names", Json::object()}};
  for (const auto& [name, entry] : names) content["names"][name] = ToJson(entry);
  for (const auto& [name, entry] : queues) content["queues"][name] = ToJson(entry);
  const bool has_replays =
      std::ranges::any_of(names, [](const auto& one) { return one.second.replay.has_value(); });
  const int version_without_log = queues.empty() && !has_replays ? 1 : 2;
  if (log) {
    content["log"] = {{"first_file", log->first_file},
                      {"lineage", log->lineage},
                      {"file", log->replies.file},
                      {"checksum", log->replies.seal}};
  }
  const std::string checksum = Checksum().Add(content.dump()).Digest();
  return Json({{"format_version", log ? kFormatVersion : version_without_log},
               {"checksum", checksum},
               {"content", std::move(content)}})
             .dump(1) +
         "\n";
}

absl::StatusOr<CheckpointIndex> CheckpointIndex::Parse(const std::string& text) {
  TD_ASSIGN_OR_RETURN(const Json json, ParseObject(text, "it is damaged: it"));
  try {
    if (const Json& version = json.at("format_version");
        !version.is_number_integer() || version < 1 || version > kFormatVersion) {
      return Malformed("it has format version ", Abbreviate(version.dump(), 40),
                       ", and this release reads versions 1 to ", kFormatVersion);
    }
    const Json& content = json.at("content");
    if (json.at("checksum") != Checksum().Add(content.dump()).Digest())
      return Malformed("it is damaged: its checksum differs");
    CheckpointIndex index{.last_version = content.at("last_version"),
                          .highest_row_id = content.value("highest_row_id", int64_t{0}),
                          .saved_at = absl::FromUnixMicros(content.at("saved_unix_us")),
                          .may_lack_writes = content.value("may_lack_writes", false)};
    for (const auto& [name, entry] : content.at("names").items()) {
      TD_ASSIGN_OR_RETURN(index.names[name], NameFrom(entry));
    }
    const Json queues = content.value("queues", Json::object());
    for (const auto& [name, entry] : queues.items()) index.queues[name] = QueueFrom(entry);
    if (content.contains("log")) {
      const Json& log = content.at("log");
      index.log = {log.at("first_file"), log.at("lineage"), {log.at("file"), log.at("checksum")}};
    }
    return index;
  } catch (const Json::exception& error) {
    return Malformed("it is damaged: ", Escape(error.what()));
  }
}

}  // namespace tdserve
