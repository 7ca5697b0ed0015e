// `tdctl top`. It asks all servers at once, makes a JSON report of the change since it last asked,
// and prints that report or tables that are drawn from it.

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <ranges>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>
#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/cli/render.h"
#include "core/base/errors.h"
#include "core/base/text.h"

namespace tdserve::cli {
namespace {

constexpr absl::Duration kMinInterval = absl::Milliseconds(100);
constexpr absl::Duration kTimeToAnswer = absl::Seconds(3);
// To find the largest names, a server visits every tensor that it has.
constexpr absl::Duration kListLargestEvery = absl::Seconds(10);
constexpr size_t kRowsOfTable = 8;

// What one server said at one moment.
struct Reading {
  absl::StatusOr<ServerStatus> status;
  absl::StatusOr<ServerActivity> activity;  // A server of release 0.1 has none.
};

std::vector<Reading> ReadAll(const std::vector<Client>& servers, bool with_holders) {
  const CallOptions call{.deadline = absl::Now() + kTimeToAnswer};
  std::vector<std::pair<Future<ServerStatus>, Future<ServerActivity>>> asked;
  asked.reserve(servers.size());
  for (const Client& server : servers)
    asked.emplace_back(server.GetStatusAsync({with_holders, call}), server.GetActivityAsync(call));
  std::vector<Reading> readings;
  readings.reserve(servers.size());
  for (auto& [status, activity] : asked) readings.push_back({status.Get(), activity.Get()});
  return readings;
}

template <typename Item>
const Item* FindByName(const std::vector<Item>& items, const std::string& name) {
  const auto found = std::ranges::find(items, name, &Item::name);
  return found != items.end() ? &*found : nullptr;
}

Json MethodRates(const ServerActivity& before, const ServerActivity& now, double seconds) {
  Json methods = Json::array();
  for (const ServerActivity::Method& method : now.methods) {
    if (method.name == "GetStatus" || method.name == "GetActivity") continue;  // Mostly our own.
    const ServerActivity::Method none;
    const ServerActivity::Method* found = FindByName(before.methods, method.name);
    const ServerActivity::Method& old = found != nullptr ? *found : none;
    const auto rate = [&](int64_t ServerActivity::Method::* total) {
      return static_cast<double>(method.*total - old.*total) / seconds;
    };
    const int64_t calls = method.call_count - old.call_count;
    if (calls == 0 && method.received_bytes == old.received_bytes &&
        method.sent_bytes == old.sent_bytes)
      continue;
    const double busy_seconds = absl::ToDoubleSeconds(method.total_time - old.total_time);
    methods.push_back(
        {{"method", method.name},
         {"calls_per_second", rate(&ServerActivity::Method::call_count)},
         {"errors_per_second", rate(&ServerActivity::Method::error_count)},
         {"received_bytes_per_second", rate(&ServerActivity::Method::received_bytes)},
         {"sent_bytes_per_second", rate(&ServerActivity::Method::sent_bytes)},
         {"mean_seconds", calls > 0 ? Json(busy_seconds / static_cast<double>(calls)) : Json()}});
  }
  return methods;
}

Json QueueDepths(const ServerActivity::Queue& queue) {
  const QueueCounts& counts = queue.counts;
  Json json = {{"name", queue.name},
               {"rows", counts.rows},
               {"max_rows", counts.settings.max_rows ? Json(*counts.settings.max_rows) : Json()},
               {"waiting_appends", counts.waiting_appends},
               {"consumers", Json::array()}};
  for (const ConsumerCounts& own : counts.consumers) {
    json["consumers"].push_back({{"name", own.name},
                                 {"pending", own.pending},
                                 {"leased", own.leased},
                                 {"failed", own.failed},
                                 {"waiting_takers", own.waiting_takers}});
  }
  return json;
}

Json ReplayRates(const ServerActivity& before, const ServerActivity::Replay& replay,
                 double seconds) {
  const ServerActivity::Replay* old = FindByName(before.replays, replay.name);
  const auto rate = [&](int64_t ReplayCounts::* total) {
    // The totals start again when a buffer is cleared.
    if (old == nullptr || replay.counts.*total < old->counts.*total) return Json();
    return Json(static_cast<double>(replay.counts.*total - old->counts.*total) / seconds);
  };
  return {{"name", replay.name},
          {"rows", replay.counts.rows},
          {"max_rows", replay.counts.settings.max_rows},
          {"inserted_per_second", rate(&ReplayCounts::inserted)},
          {"sampled_per_second", rate(&ReplayCounts::sampled)},
          {"waiting_appends", replay.counts.waiting_appends},
          {"waiting_samples", replay.counts.waiting_samples}};
}

void AddActivity(const absl::StatusOr<ServerActivity>& earlier, const ServerActivity& now,
                 Json& json) {
  // Without an earlier reading of this very process, the rates are those since its start.
  const ServerActivity start;
  const ServerActivity& before =
      earlier.ok() && earlier->instance_id == now.instance_id ? *earlier : start;
  const double seconds = absl::ToDoubleSeconds(now.uptime - before.uptime);
  json["uptime_seconds"] = absl::ToDoubleSeconds(now.uptime);
  json["methods"] = MethodRates(before, now, seconds);
  for (const ServerActivity::Queue& queue : now.queues)
    json["queues"].push_back(QueueDepths(queue));
  for (const ServerActivity::Replay& replay : now.replays)
    json["replays"].push_back(ReplayRates(before, replay, seconds));
  for (const ServerActivity::SlowCall& call : now.slow_calls) {
    json["slow_calls"].push_back({{"method", call.method},
                                  {"name", call.name},
                                  {"client", call.client},
                                  {"seconds", absl::ToDoubleSeconds(call.duration)},
                                  {"age_seconds", absl::ToDoubleSeconds(call.age)},
                                  {"code", absl::StatusCodeToString(call.code)}});
  }
}

Json ReportOn(const std::string& address, const Reading& before, const Reading& now) {
  Json json = {{"address", address}, {"error", nullptr}};
  for (const char* list : {"memory", "methods", "queues", "replays", "largest_names", "slow_calls"})
    json[list] = Json::array();
  if (!now.status.ok()) {
    json["error"] = now.status.status().message();
    return json;
  }
  const ServerStatus& status = *now.status;
  json["name_count"] = status.name_count;
  json["result_count"] = status.result_count;
  json["waiter_count"] = status.waiter_count;
  for (const ServerStatus::Memory& memory : status.memory) {
    json["memory"].push_back({{"device", memory.device},
                              {"used_bytes", memory.used_bytes},
                              {"max_bytes", memory.max_bytes}});
  }
  for (const auto& [name, held_bytes] : status.largest_names)
    json["largest_names"].push_back({{"name", name}, {"held_bytes", held_bytes}});
  json["uptime_seconds"] = nullptr;
  if (now.activity.ok()) AddActivity(before.activity, *now.activity, json);
  return json;
}

// How the values of a report are shown. Null is a dash.
std::string Text(const Json& value) {
  constexpr size_t kMaxBytes = 40;
  return value.is_string() ? Escape(Abbreviate(value.get<std::string>(), kMaxBytes))
         : value.is_null() ? "-"
                           : value.dump();
}
std::string Bytes(const Json& value) { return FormatBytes(std::llround(value.get<double>())); }
std::string Rate(const Json& value) {
  if (value.is_null()) return "-";
  const auto rate = value.get<double>();
  return absl::StrFormat("%.*f", rate > 0 && rate < 10 ? 1 : 0, rate);
}
std::string Time(const Json& value) {
  if (value.is_null()) return "-";
  const auto seconds = value.get<double>();
  if (seconds >= 10) return absl::FormatDuration(absl::Seconds(std::llround(seconds)));
  return seconds >= 1 ? absl::StrFormat("%.1fs", seconds)
                      : absl::StrFormat("%.3gms", seconds * 1000);
}
std::string Consumers(const Json& consumers) {
  return absl::StrJoin(consumers, ", ", [](std::string* out, const Json& own) {
    absl::StrAppend(out, Text(own["name"]), " ", Text(own["pending"]), "/", Text(own["leased"]),
                    "/", Text(own["failed"]));
  });
}

struct Column {
  const char* title;
  const char* field;
  std::string (*format)(const Json&) = Text;
};

// One table of the items that all servers have under `list`, greatest in `order` first.
std::string FormatList(const Json& servers, const char* list, double (*order)(const Json&),
                       const std::vector<Column>& columns) {
  std::vector<std::pair<const Json*, const Json*>> items;
  for (const Json& server : servers) {
    for (const Json& item : server[list]) items.emplace_back(&item, &server);
  }
  if (items.empty()) return "";
  std::ranges::stable_sort(items, std::greater(),
                           [&](const auto& one) { return order(*one.first); });
  const bool names_server = servers.size() > 1;
  Table table(1);
  if (names_server) table[0].emplace_back("SERVER");
  for (const Column& column : columns) table[0].emplace_back(column.title);
  for (const auto& [item, server] : items | std::views::take(kRowsOfTable)) {
    std::vector<std::string>& row = table.emplace_back();
    if (names_server) row.push_back(Text((*server)["address"]));
    for (const Column& column : columns) row.push_back(column.format((*item)[column.field]));
  }
  const size_t more = items.size() + 1 - table.size();
  return absl::StrCat("\n", FormatTable(table), more > 0 ? absl::StrCat(more, " more\n") : "");
}

std::string FormatServers(const Json& servers) {
  Table table = {{"SERVER", "UP", "MEMORY", "NAMES", "RESULTS", "WAITING", "CALLS/S", "ERRORS/S",
                  "IN/S", "OUT/S"}};
  std::string errors;
  for (const Json& server : servers) {
    if (!server["error"].is_null()) {
      table.push_back({Text(server["address"]), "no answer"});
      absl::StrAppend(&errors, Text(server["address"]), ": ",
                      Escape(server["error"].get<std::string>()), "\n");
      continue;
    }
    const Json& memory = server["memory"].at(0);
    std::vector<std::string>& row = table.emplace_back(std::vector{
        Text(server["address"]), Time(server["uptime_seconds"]),
        absl::StrCat(Bytes(memory["used_bytes"]), " of ", Bytes(memory["max_bytes"])),
        Text(server["name_count"]), Text(server["result_count"]), Text(server["waiter_count"])});
    if (server["uptime_seconds"].is_null()) continue;
    const auto sum = [&](const char* field) {
      double total = 0;
      for (const Json& method : server["methods"]) total += method[field].get<double>();
      return Json(total);
    };
    row.insert(row.end(),
               {Rate(sum("calls_per_second")), Rate(sum("errors_per_second")),
                Bytes(sum("received_bytes_per_second")), Bytes(sum("sent_bytes_per_second"))});
  }
  return FormatTable(table) + errors;
}

std::string FormatReport(const Json& servers) {
  const auto by_rows = [](const Json& item) { return item["rows"].get<double>(); };
  return absl::StrCat(
      FormatServers(servers),
      FormatList(servers, "methods",
                 [](const Json& item) { return item["calls_per_second"].get<double>(); },
                 {{"METHOD", "method"},
                  {"CALLS/S", "calls_per_second", Rate},
                  {"ERRORS/S", "errors_per_second", Rate},
                  {"MEAN", "mean_seconds", Time},
                  {"IN/S", "received_bytes_per_second", Bytes},
                  {"OUT/S", "sent_bytes_per_second", Bytes}}),
      FormatList(servers, "queues", by_rows,
                 {{"QUEUE", "name"},
                  {"ROWS", "rows"},
                  {"MAX_ROWS", "max_rows"},
                  {"WAITING APPENDS", "waiting_appends"},
                  {"PENDING/LEASED/FAILED", "consumers", Consumers}}),
      FormatList(servers, "replays", by_rows,
                 {{"REPLAY", "name"},
                  {"ROWS", "rows"},
                  {"MAX_ROWS", "max_rows"},
                  {"APPENDED/S", "inserted_per_second", Rate},
                  {"DRAWN/S", "sampled_per_second", Rate}}),
      FormatList(servers, "slow_calls",
                 [](const Json& item) { return -item["age_seconds"].get<double>(); },
                 {{"SLOW CALL", "method"},
                  {"NAME", "name"},
                  {"TOOK", "seconds", Time},
                  {"AGO", "age_seconds", Time},
                  {"CODE", "code"},
                  {"CLIENT", "client"}}),
      FormatList(servers, "largest_names",
                 [](const Json& item) { return item["held_bytes"].get<double>(); },
                 {{"LARGEST", "name"}, {"HOLDS", "held_bytes", Bytes}}));
}

// On a terminal a report replaces the last, and is cut to fit. Elsewhere it follows it.
std::string ForScreen(const std::string& text, bool is_first) {
  winsize screen{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen) != 0) return is_first ? text : "\n" + text;
  std::vector<std::string_view> lines = absl::StrSplit(text, '\n');
  if (screen.ws_row > 0 && lines.size() > screen.ws_row) {
    lines.resize(screen.ws_row);
    lines.back() = "";
  }
  // Home, clear, and wrap no line until the report is drawn.
  return absl::StrCat("\x1b[H\x1b[2J\x1b[?7l", absl::StrJoin(lines, "\n"), "\x1b[?7h");
}

}  // namespace

absl::StatusOr<std::string> Top(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const absl::Duration interval,
                      ParseDuration("--interval", arguments.interval));
  if (interval < kMinInterval || interval > absl::Hours(1)) {
    return Error(Reason::kInvalidValue, "--interval must be from 100ms to 1h, got ",
                 Quote(arguments.interval));
  }
  const std::vector<Client> servers = client.servers();
  std::vector<Reading> before = ReadAll(servers, /*with_holders=*/false);
  absl::Time listed_largest = absl::InfinitePast();
  for (int64_t count = 0; count != arguments.report_count; ++count) {
    absl::SleepFor(count == 0 ? std::min(interval, absl::Seconds(1)) : interval);
    const bool lists_largest = absl::Now() - listed_largest >= kListLargestEvery;
    if (lists_largest) listed_largest = absl::Now();
    std::vector<Reading> now = ReadAll(servers, lists_largest);
    Json report = Json::array();
    for (size_t i = 0; i < servers.size(); ++i) {
      if (!lists_largest && now[i].status.ok() && before[i].status.ok())
        now[i].status->largest_names = before[i].status->largest_names;
      report.push_back(ReportOn(servers[i].address(), before[i], now[i]));
    }
    std::cout << Output(arguments.json, report, ForScreen(FormatReport(report), count == 0));
    if (!std::cout.flush()) return absl::AbortedError("cannot write to standard output");
    before = std::move(now);
  }
  const auto has_answered = [](const Reading& reading) { return reading.status.ok(); };
  if (std::ranges::none_of(before, has_answered)) return before.front().status.status();
  return "";
}

}  // namespace tdserve::cli
