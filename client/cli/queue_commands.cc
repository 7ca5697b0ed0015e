// The commands that are about queues.

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/cli/render.h"
#include "core/base/errors.h"
#include "core/base/text.h"

namespace tdserve::cli {
namespace {

// The words are integers or strings, as the queue's keys are.
absl::StatusOr<RowKeys> ParseRowKeys(const RemoteQueue& queue,
                                     const std::vector<std::string>& words) {
  TD_ASSIGN_OR_RETURN(const QueueCounts counts, queue.Counts());
  if (counts.rows == 0) return words;
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict first,
                      queue.Where({}, {.select = std::vector<NestedKey>(), .limit = 1}));
  TD_ASSIGN_OR_RETURN(const Value key, first.Get(counts.settings.key));
  if (std::ranges::none_of(GroupValues(key), [](const NonTensorValue& one) {
        return one.get_if<int64_t>() != nullptr;
      }))
    return words;
  std::vector<int64_t> integers;
  for (const std::string& word : words) {
    if (!absl::SimpleAtoi(word, &integers.emplace_back()))
      return Error(Reason::kInvalidValue, "the keys of ", Quote(queue.name()),
                   " are integers, got ", Quote(word));
  }
  return integers;
}

// Why the pending rows of a consumer are not being taken.
std::string FormatObstacles(const ConsumerCounts& own) {
  std::vector<std::string> obstacles;
  obstacles.reserve(own.lacking.size() + 2);
  for (const auto& [column, rows] : own.lacking)
    obstacles.push_back(absl::StrCat(rows, " lack ", FormatKey(column)));
  if (own.unmatched > 0)
    obstacles.push_back(absl::StrCat(own.unmatched, " do not meet the condition"));
  if (own.in_incomplete_groups > 0)
    obstacles.push_back(absl::StrCat(own.in_incomplete_groups, " are in incomplete groups"));
  return obstacles.empty() ? "-" : absl::StrJoin(obstacles, "; ");
}

Json ToJson(const ConsumerCounts& own) {
  Json json = {{"name", own.name},
               {"pending", own.pending},
               {"leased", own.leased},
               {"failed", own.failed},
               {"waiting_takers", own.waiting_takers},
               {"ready", own.ready},
               {"unmatched", own.unmatched},
               {"complete_groups", own.complete_groups ? Json(*own.complete_groups) : Json()},
               {"in_incomplete_groups", own.in_incomplete_groups},
               {"lacking", Json::array()}};
  for (const auto& [column, rows] : own.lacking)
    json["lacking"].push_back({{"column", column.parts()}, {"rows", rows}});
  return json;
}

std::string FormatColumns(const QueueCounts& counts) {
  Table table = {{"COLUMN", "TYPE", "SHAPE", "SIZE"}};
  for (const auto& [entry, held_bytes] : counts.columns)
    table.push_back({FormatKey(entry.key), FormatType(entry), FormatSizes(entry.shape),
                     FormatBytes(held_bytes)});
  return table.size() > 1 ? "\n" + FormatTable(table) : "";
}

}  // namespace

Json ToJson(const std::string& name, const QueueCounts& counts) {
  const QueueSettings& settings = counts.settings;
  Json json = {{"name", name},
               {"kind", "queue"},
               {"key", settings.key.parts()},
               {"rows", counts.rows},
               {"max_rows", settings.max_rows ? Json(*settings.max_rows) : Json()},
               {"max_deliveries", settings.max_deliveries},
               {"finished", counts.is_finished},
               {"waiting_appends", counts.waiting_appends},
               {"consumers", Json::array()},
               {"columns", Json::array()}};
  for (const ConsumerCounts& own : counts.consumers) json["consumers"].push_back(ToJson(own));
  for (const auto& [entry, held_bytes] : counts.columns)
    json["columns"].emplace_back(cli::ToJson(entry))["held_bytes"] = held_bytes;
  return json;
}

std::string FormatQueue(const std::string& name, const QueueCounts& counts) {
  std::string text = absl::StrCat(Escape(name), ": queue of ", counts.rows, " rows by ",
                                  FormatKey(counts.settings.key));
  if (counts.settings.max_rows) absl::StrAppend(&text, ", at most ", *counts.settings.max_rows);
  if (counts.waiting_appends > 0)
    absl::StrAppend(&text, "; ", counts.waiting_appends, " appends wait for room");
  absl::StrAppend(&text, counts.is_finished ? "; finished\n" : "\n");
  Table table = {
      {"CONSUMER", "PENDING", "READY", "GROUPS", "LEASED", "FAILED", "TAKERS", "HELD UP"}};
  for (const ConsumerCounts& own : counts.consumers) {
    table.push_back({Escape(own.name), absl::StrCat(own.pending), absl::StrCat(own.ready),
                     own.complete_groups ? absl::StrCat(*own.complete_groups) : "-",
                     absl::StrCat(own.leased), absl::StrCat(own.failed),
                     absl::StrCat(own.waiting_takers), FormatObstacles(own)});
  }
  return table.size() > 1 ? text + FormatTable(table) : text;
}

absl::StatusOr<std::string> ShowQueue(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const RemoteQueue queue, client.OpenQueue(arguments.name));
  TD_ASSIGN_OR_RETURN(const QueueCounts counts, queue.Counts());
  return Output(arguments.json, ToJson(arguments.name, counts),
                FormatQueue(arguments.name, counts) + FormatColumns(counts));
}

absl::StatusOr<std::string> CreateQueue(const Client& client, const Arguments& arguments) {
  QueueOptions options{.max_rows = arguments.max_rows, .max_deliveries = arguments.max_deliveries};
  TD_ASSIGN_OR_RETURN(options.key, ParseKey(arguments.key));
  if (!arguments.consumers.empty() || arguments.no_consumers)
    options.consumers = arguments.consumers;
  if (arguments.not_durable) options.durable = false;
  TD_RETURN_IF_ERROR(client.OpenQueue(arguments.name, options).status());
  return ShowQueue(client, arguments);
}

absl::StatusOr<std::string> ShowFailed(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const RemoteQueue queue, client.OpenQueue(arguments.name));
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict failed,
                      queue.Failed(arguments.consumer, {.limit = arguments.head_rows}));
  return FormatSmallRows(arguments.json, failed);
}

absl::StatusOr<std::string> RetryFailed(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const RemoteQueue queue, client.OpenQueue(arguments.name));
  std::optional<RowKeys> keys;
  if (!arguments.row_keys.empty()) {
    TD_ASSIGN_OR_RETURN(keys, ParseRowKeys(queue, arguments.row_keys));
  }
  TD_ASSIGN_OR_RETURN(const int64_t count, queue.Retry(keys, arguments.consumer));
  return Output(arguments.json, {{"count", count}},
                absl::StrCat(count, " rows are offered again\n"));
}

absl::StatusOr<std::string> DeleteRows(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const RemoteQueue queue, client.OpenQueue(arguments.name));
  TD_ASSIGN_OR_RETURN(const RowKeys keys, ParseRowKeys(queue, arguments.row_keys));
  TD_ASSIGN_OR_RETURN(const int64_t count, queue.Delete(keys));
  return Output(arguments.json, {{"count", count}}, absl::StrCat("deleted ", count, " rows\n"));
}

absl::StatusOr<std::string> FinishQueue(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const RemoteQueue queue, client.OpenQueue(arguments.name));
  TD_RETURN_IF_ERROR(queue.Finish());
  return ShowQueue(client, arguments);
}

}  // namespace tdserve::cli
