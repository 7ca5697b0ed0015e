// The commands that are about servers, and not about tensordicts.

#include <algorithm>
#include <iostream>

#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/cli/render.h"
#include "core/base/errors.h"
#include "core/base/text.h"

namespace tdserve::cli {
namespace {

Json ToJson(const std::string& address, const ServerStatus& status) {
  Json json = {{"address", address},
               {"server_version", status.server_version},
               {"name_count", status.name_count},
               {"result_count", status.result_count},
               {"waiter_count", status.waiter_count},
               {"upload_count", status.upload_count},
               {"download_count", status.download_count},
               {"reserved_bytes", status.reserved_bytes},
               {"metadata_bytes", status.metadata_bytes},
               {"max_metadata_bytes", status.max_metadata_bytes},
               {"largest_names", Json::array()},
               {"checkpoint_age_seconds", nullptr},
               {"checkpoint_error", status.checkpoint_error},
               {"durability", status.durability},
               {"log_bytes", status.log_bytes},
               {"log_error", status.log_error}};
  for (const ServerStatus::Memory& memory : status.memory) {
    json["memory"].push_back({{"device", memory.device},
                              {"used_bytes", memory.used_bytes},
                              {"max_bytes", memory.max_bytes},
                              {"name_bytes", memory.name_bytes},
                              {"result_bytes", memory.result_bytes}});
  }
  for (const auto& [name, held_bytes] : status.largest_names)
    json["largest_names"].push_back({{"name", name}, {"held_bytes", held_bytes}});
  if (status.checkpoint_age)
    json["checkpoint_age_seconds"] = absl::ToDoubleSeconds(*status.checkpoint_age);
  return json;
}

std::string FormatStatus(const std::string& address, const ServerStatus& status) {
  const auto share = [](int64_t used, int64_t most) {
    return absl::StrCat(FormatBytes(used), " of ", FormatBytes(most));
  };
  Table table = {
      {"server", absl::StrCat("tdserve ", Escape(status.server_version), " at ", Escape(address))},
      {"names", absl::StrCat(status.name_count)},
      {"results", absl::StrCat(status.result_count)},
      {"waiters", absl::StrCat(status.waiter_count)},
      {"streams", absl::StrCat(status.upload_count, " up, ", status.download_count, " down")}};
  for (const auto& [device, used, most, in_names, in_results] : status.memory) {
    table.push_back({Escape(device),
                     absl::StrCat(share(used, most), ": ", FormatBytes(in_names), " in names, ",
                                  FormatBytes(in_results), " in results, ",
                                  FormatBytes(std::max<int64_t>(used - in_names - in_results, 0)),
                                  " in transfers and old versions")});
  }
  if (status.reserved_bytes > 0) {
    table.push_back({"reserved", absl::StrCat(FormatBytes(status.reserved_bytes),
                                              " of the device, in use or kept for reuse")});
  }
  table.push_back({"metadata", share(status.metadata_bytes, status.max_metadata_bytes)});
  table.push_back(
      {"checkpoint",
       status.checkpoint_age
           ? absl::FormatDuration(absl::Ceil(*status.checkpoint_age, absl::Seconds(1))) + " old"
           : "off"});
  if (!status.checkpoint_error.empty()) table.push_back({"", Escape(status.checkpoint_error)});
  if (status.durability == "log" || status.durability == "sync")
    table.push_back(
        {"log", absl::StrCat(FormatBytes(status.log_bytes), ", --durability ", status.durability)});
  if (!status.log_error.empty()) table.push_back({"", Escape(status.log_error)});
  Table largest = {{"LARGEST", "HOLDS"}};
  for (const auto& [name, held_bytes] : status.largest_names)
    largest.push_back({Escape(name), FormatBytes(held_bytes)});
  return FormatTable(table) + (largest.size() > 1 ? "\n" + FormatTable(largest) : "");
}

absl::Status AddQueues(const Client& server, Json& json, std::string& text) {
  TD_ASSIGN_OR_RETURN(const std::vector<TensorDictInfo> infos, server.List());
  for (const TensorDictInfo& info : infos) {
    if (!info.is_queue) continue;
    const absl::StatusOr<RemoteQueue> queue = server.OpenQueue(info.name);
    const absl::StatusOr<QueueCounts> counts = queue.ok() ? queue->Counts() : queue.status();
    if (ReasonOf(counts.status()) == Reason::kNameNotFound) continue;  // It has just been deleted.
    TD_RETURN_IF_ERROR(counts.status());
    json.push_back(cli::ToJson(info.name, *counts));
    absl::StrAppend(&text, "\n", FormatQueue(info.name, *counts));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> Status(const Client& client, const Arguments& arguments) {
  Json json = Json::array();
  std::string text;
  for (const Client& server : client.servers()) {
    TD_ASSIGN_OR_RETURN(const ServerStatus status, server.GetStatus({.with_holders = true}));
    json.push_back(ToJson(server.address(), status));
    absl::StrAppend(&text, text.empty() ? "" : "\n", FormatStatus(server.address(), status));
    TD_RETURN_IF_ERROR(AddQueues(server, json.back()["queues"] = Json::array(), text));
  }
  return Output(arguments.json, json.size() == 1 ? json[0] : json, std::move(text));
}

absl::StatusOr<std::string> Health(const Client& client, const Arguments& arguments) {
  TD_RETURN_IF_ERROR(client.CheckHealth({.idle_timeout = absl::Seconds(5)}));
  return Output(arguments.json, {{"serving", true}}, "serving\n");
}

absl::StatusOr<std::string> Checkpoint(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const Checkpointed saved, client.Checkpoint());
  return Output(arguments.json,
                {{"name_count", saved.name_count}, {"written_bytes", saved.written_bytes}},
                absl::StrCat(saved.name_count, " names are durable; wrote ",
                             FormatBytes(saved.written_bytes), "\n"));
}

absl::StatusOr<std::string> Locate(const Client& client, const Arguments& arguments) {
  const std::string address = client.ServerOf(arguments.name).address();
  return Output(arguments.json, {{"server", address}}, Escape(address) + "\n");
}

absl::StatusOr<std::string> Rebalance(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const Client from,
                      arguments.from.empty() ? client : Connect(arguments.from, arguments));
  const auto print = [&](const NameMove& move) {
    const std::string_view error = move.status.message();
    const Json json = {{"name", move.name},
                       {"from", move.from},
                       {"to", move.to},
                       {"error", move.status.ok() ? Json() : Json(error)}};
    std::cout << Output(arguments.json, json,
                        absl::StrCat(Escape(move.name), ": ", Escape(move.from), " -> ",
                                     Escape(move.to),
                                     move.status.ok() ? "" : " failed: ", Escape(error), "\n"))
              << std::flush;
  };
  TD_ASSIGN_OR_RETURN(
      const std::vector<NameMove> moves,
      WithContext(client.Rebalance(from, {.dry_run = arguments.dry_run, .on_move = print}),
                  "the rebalance has stopped, and can be run again"));
  const auto has_failed = [](const NameMove& move) { return !move.status.ok(); };
  if (const int64_t failed = std::ranges::count_if(moves, has_failed); failed > 0)
    return absl::AbortedError(absl::StrCat(failed, " of ", moves.size(), " names have not moved"));
  if (arguments.json) return "";
  return absl::StrCat(moves.size(), moves.size() == 1 ? " name " : " names ",
                      arguments.dry_run ? "would move\n" : "moved\n");
}

}  // namespace tdserve::cli
