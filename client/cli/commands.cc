#include "client/cli/commands.h"

#include <algorithm>
#include <map>

#include <absl/container/flat_hash_set.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "client/cli/files.h"
#include "client/cli/progress_bar.h"
#include "client/cli/render.h"
#include "core/base/names.h"
#include "core/base/text.h"
#include "core/model/node.h"
#include "tdserve/client.h"

namespace tdserve::cli {
namespace {

absl::StatusOr<std::vector<NestedKey>> ParseKeys(absl::Span<const std::string> texts) {
  std::vector<NestedKey> keys;
  for (const std::string& text : texts) {
    TD_ASSIGN_OR_RETURN(keys.emplace_back(), ParseKey(text));
  }
  return keys;
}

absl::StatusOr<std::string> SaveAndReport(const Arguments& arguments, const TensorDict& td,
                                          const FileMetadata& metadata = {}) {
  TD_RETURN_IF_ERROR(Save(td, metadata, arguments.file));
  if (IsStandardStream(arguments.file)) return "";
  const int64_t bytes = TensorBytes(td);
  return Output(arguments.json, {{"file", arguments.file}, {"tensor_bytes", bytes}},
                absl::StrCat("wrote ", FormatBytes(bytes), " to ", Escape(arguments.file), "\n"));
}

absl::StatusOr<RowIndex> ParseRows(const std::string& text) {
  const absl::Status invalid = Error(
      Reason::kInvalidValue, "--rows expects 3 or 0,2,5 or START:STOP[:STEP], got ", Quote(text));
  const bool is_slice = text.find(':') != std::string::npos;
  std::vector<std::optional<int64_t>> numbers;
  std::vector<int64_t> rows;
  for (const std::string_view part : absl::StrSplit(text, is_slice ? ':' : ',')) {
    const bool given = absl::SimpleAtoi(part, &rows.emplace_back());
    if (!given && !(is_slice && part.empty())) return invalid;
    numbers.push_back(given ? std::optional(rows.back()) : std::nullopt);
  }
  if (!is_slice) return rows.size() == 1 ? RowIndex(rows[0]) : RowIndex::Rows(std::move(rows));
  if (numbers.size() > 3) return invalid;
  numbers.resize(3);
  return Slice{numbers[0], numbers[1], numbers[2].value_or(1)};
}

// Whether the name exists, and is of the kind that `flag` stands for.
absl::StatusOr<bool> Is(bool TensorDictInfo::* flag, const Client& client,
                        const std::string& name) {
  const absl::StatusOr<TensorDictInfo> info = client[name].Stat();
  if (!info.ok() && ReasonOf(info.status()) != Reason::kNameNotFound) return info.status();
  return info.ok() && (*info).*flag;
}

absl::StatusOr<bool> IsQueue(const Client& client, const std::string& name) {
  return Is(&TensorDictInfo::is_queue, client, name);
}

absl::StatusOr<bool> IsWeights(const Client& client, const std::string& name) {
  return Is(&TensorDictInfo::is_weights, client, name);
}

absl::StatusOr<std::string> ShowWeights(const Client& client, const Arguments& arguments) {
  if (!arguments.at.empty() || !arguments.rows.empty() || !arguments.select.empty() ||
      !arguments.exclude.empty())
    return Error(Reason::kInvalidValue, "published weights are shown whole, as their versions");
  return Versions(client, arguments);
}

absl::StatusOr<std::string> GetWeights(const Client& client, const Arguments& arguments) {
  if (!arguments.at.empty() || !arguments.rows.empty())
    return Error(Reason::kInvalidValue, "published weights take only --select and --exclude");
  TD_ASSIGN_OR_RETURN(const std::vector<NestedKey> select, ParseKeys(arguments.select));
  TD_ASSIGN_OR_RETURN(const std::vector<NestedKey> exclude, ParseKeys(arguments.exclude));
  TD_ASSIGN_OR_RETURN(const std::vector<WeightsVersion> versions, client.Versions(arguments.name));
  if (versions.empty())
    return Error(Reason::kNameNotFound, Quote(arguments.name), " has no complete version yet");
  TD_ASSIGN_OR_RETURN(LoadedWeights loaded,
                      client.Load(arguments.name, {.version = arguments.weights_version}));
  if (!select.empty()) {
    TD_ASSIGN_OR_RETURN(loaded.state_dict, loaded.state_dict.Select(select));
  }
  TD_ASSIGN_OR_RETURN(loaded.state_dict, loaded.state_dict.Exclude(exclude));
  return SaveAndReport(arguments, loaded.state_dict, {{"version", absl::StrCat(loaded.version)}});
}

// Of a queue, it is a view of a copy of the rows, of which only the first `needed_rows` may matter.
absl::StatusOr<RemoteTensorDict> ViewOf(const Client& client, const Arguments& arguments,
                                        std::optional<int64_t> needed_rows = {}) {
  RemoteTensorDict view = client[arguments.name];
  TD_ASSIGN_OR_RETURN(const bool is_queue, IsQueue(client, arguments.name));
  if (is_queue) {
    TD_ASSIGN_OR_RETURN(const RemoteQueue queue, client.OpenQueue(arguments.name));
    TD_ASSIGN_OR_RETURN(view, queue.Where({}, {.limit = needed_rows}));
  }
  TD_ASSIGN_OR_RETURN(const std::vector<NestedKey> at, ParseKeys(arguments.at));
  TD_ASSIGN_OR_RETURN(const std::vector<NestedKey> select, ParseKeys(arguments.select));
  TD_ASSIGN_OR_RETURN(const std::vector<NestedKey> exclude, ParseKeys(arguments.exclude));
  for (const NestedKey& key : at) view = view.At(key);
  if (!select.empty()) view = view.Select(select);
  if (!exclude.empty()) view = view.Exclude(exclude);
  if (arguments.rows.empty()) return view;
  TD_ASSIGN_OR_RETURN(const RowIndex rows, ParseRows(arguments.rows));
  return view.Index(rows);
}

// Gives the content of a plain file the leading dimensions of its tensors as its batch size.
absl::StatusOr<TensorDict> WithBatchDims(const TensorDict& td, int batch_dims) {
  if (batch_dims < 0 || batch_dims == td.batch_dims()) return td;
  const std::vector<EntryInfo> entries = td.Describe();
  if (td.batch_dims() > 0 || entries.empty() || std::ssize(entries[0].shape) < batch_dims) {
    return Error(Reason::kIncompatible, "--batch-dims ", batch_dims,
                 " needs a file without a batch size, whose tensors have that many dimensions");
  }
  const Shape& shape = entries[0].shape;
  TD_ASSIGN_OR_RETURN(TensorDict batched,
                      TensorDict::Create({shape.begin(), shape.begin() + batch_dims}));
  TD_RETURN_IF_ERROR(batched.Update(td));
  return batched;
}

std::string FormatList(const Arguments& arguments, const std::vector<TensorDictInfo>& infos) {
  Json json = Json::array();
  Table table = {{"NAME", "BATCH", "SIZE", "DEVICE", "VERSION"}};
  const bool several_servers = arguments.address.find(',') != std::string::npos;
  if (several_servers) table[0].emplace_back("SERVER");
  const bool has_bounds = std::ranges::any_of(infos, [](const TensorDictInfo& info) {
    return info.max_rows || info.expires_in != absl::InfiniteDuration();
  });
  if (has_bounds) table[0].insert(table[0].end(), {"MAX_ROWS", "EXPIRES_IN"});
  for (const TensorDictInfo& info : infos) {
    json.push_back(ToJson(info));
    const std::string batch = FormatShape(info.batch_size) + (info.is_queue    ? " queue"
                                                              : info.is_replay ? " replay"
                                                                               : "");
    table.push_back({Escape(info.name), info.is_weights ? "weights" : batch,
                     FormatBytes(info.tensor_bytes), Escape(info.device),
                     absl::StrCat(info.version)});
    if (several_servers) table.back().push_back(Escape(info.server));
    if (!has_bounds) continue;
    table.back().push_back(info.max_rows ? absl::StrCat(*info.max_rows) : "-");
    table.back().push_back(FormatExpiry(info));
  }
  return Output(arguments.json, json, FormatTable(table));
}

// Lists the names that a command wrote.
absl::StatusOr<std::string> Report(const Arguments& arguments,
                                   const std::vector<RemoteTensorDict>& written) {
  std::vector<TensorDictInfo> infos;
  for (const RemoteTensorDict& td : written) {
    TD_ASSIGN_OR_RETURN(Description description, td.Describe());
    infos.push_back(std::move(description.info));
  }
  return FormatList(arguments, infos);
}

template <typename Copying, typename InPlace>
absl::StatusOr<std::string> Rename(const Client& client, const Arguments& arguments,
                                   Copying copying, InPlace in_place) {
  if (arguments.inplace == !arguments.save_as.empty()) {
    return Error(Reason::kInvalidValue, "give either --save-as NAME or --inplace");
  }
  RemoteTensorDict td = client[arguments.name];
  if (arguments.inplace) {
    TD_RETURN_IF_ERROR((td.*in_place)(arguments.separator, {}).status());
  } else {
    TD_ASSIGN_OR_RETURN(td, (td.*copying)(arguments.separator, {}));
    TD_ASSIGN_OR_RETURN(td, td.SaveAs(arguments.save_as));
  }
  return Report(arguments, {td});
}

// SaveAs would refuse these only after other parts had been saved.
absl::Status CheckTargets(const Client& client, const std::string& source,
                          const std::vector<std::string>& names) {
  absl::flat_hash_set<std::string_view> seen;
  for (const std::string& name : names) {
    if (!seen.insert(name).second)
      return Error(Reason::kInvalidValue, "two parts are named ", Quote(name));
    TD_RETURN_IF_ERROR(WithContext(CheckStoredName(name), Quote(name)));
    if (client.ServerOf(name).address() != client.ServerOf(source).address()) {
      return Error(Reason::kInvalidValue, Quote(name), " and ", Quote(source),
                   " belong on different servers; give them the same {tag}");
    }
    if (const auto info = client[name].Stat(); info.ok() && info->is_locked) {
      return Error(Reason::kLocked, "tensordict ", Quote(name), " is locked");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<absl::Duration> ParseDuration(std::string_view flag, const std::string& text) {
  absl::Duration duration = absl::InfiniteDuration();
  if (text.empty() || absl::ParseDuration(text, &duration)) return duration;
  return Error(Reason::kInvalidValue, flag, " expects a duration such as 30s or 5m, got ",
               Quote(text));
}

absl::StatusOr<Client> Connect(const std::string& address, const Arguments& arguments) {
  return Client::Connect(address, {.retry_for = absl::Seconds(2),
                                   .token_file = arguments.token_file,
                                   .tls = arguments.tls,
                                   .ca_file = arguments.ca_file,
                                   .cert_file = arguments.cert_file,
                                   .key_file = arguments.key_file});
}

absl::StatusOr<std::string> Run(Command command, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const Client client, Connect(arguments.address, arguments));
  absl::StatusOr<std::string> output = CatchErrors([&] { return command(client, arguments); });
  client.WaitForReleases(absl::Seconds(1));
  return output;
}

absl::StatusOr<std::string> Put(const Client& client, const Arguments& arguments) {
  PutOptions options{.placement = arguments.host ? Placement::kHost : Placement::kDevice,
                     .durable = !arguments.not_durable};
  TD_ASSIGN_OR_RETURN(options.ttl, ParseDuration("--ttl", arguments.ttl));
  TD_ASSIGN_OR_RETURN(Loaded loaded, Load(arguments.file));
  TensorDict& td = loaded.td;
  TD_ASSIGN_OR_RETURN(td, WithBatchDims(td, arguments.batch_dims));
  if (!arguments.drop_metadata) options.metadata = std::move(loaded.metadata);
  ProgressBar progress("put");
  options.call = progress.Attach();
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict stored, client.Put(arguments.name, td, options));
  return Report(arguments, {stored});
}

absl::StatusOr<std::string> Get(const Client& client, const Arguments& arguments) {
  ProgressBar progress("get");  // Its clock starts with the first call.
  TD_ASSIGN_OR_RETURN(const bool is_weights, IsWeights(client, arguments.name));
  if (is_weights || arguments.weights_version) return GetWeights(client, arguments);
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict view, ViewOf(client, arguments));
  TD_ASSIGN_OR_RETURN(const TensorDict td, view.Fetch({.call = progress.Attach()}));
  TD_ASSIGN_OR_RETURN(const bool is_queue, IsQueue(client, arguments.name));
  if (is_queue) return SaveAndReport(arguments, td);
  TD_ASSIGN_OR_RETURN(const Description name, client[arguments.name].Select({}).Describe());
  return SaveAndReport(arguments, td, name.info.metadata);
}

absl::StatusOr<std::string> Append(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(Loaded loaded, Load(arguments.file));
  TensorDict& td = loaded.td;
  TD_ASSIGN_OR_RETURN(
      td, WithBatchDims(
              td, arguments.batch_dims < 0 && td.batch_dims() == 0 ? 1 : arguments.batch_dims));
  ProgressBar progress("append");
  TD_ASSIGN_OR_RETURN(const bool is_queue, IsQueue(client, arguments.name));
  if (is_queue) {
    TD_ASSIGN_OR_RETURN(const RemoteQueue queue,
                        client.OpenQueue(arguments.name, {.max_rows = arguments.max_rows}));
    TD_ASSIGN_OR_RETURN(const int64_t row_count, queue.Append(td, {.call = progress.Attach()}));
    return Output(
        arguments.json, {{"row_count", row_count}},
        absl::StrCat("added ", td.batch_size()[0], " rows; there are now ", row_count, "\n"));
  }
  TD_ASSIGN_OR_RETURN(const Appended appended,
                      client.Append(arguments.name, td,
                                    {.max_rows = arguments.max_rows, .call = progress.Attach()}));
  return Output(arguments.json,
                {{"version", appended.version},
                 {"row_count", appended.row_count},
                 {"first_row_id", appended.first_row_id}},
                absl::StrCat("added ", td.batch_size()[0], " rows from id ", appended.first_row_id,
                             "; there are now ", appended.row_count, "\n"));
}

absl::StatusOr<std::string> Wait(const Client& client, const Arguments& arguments) {
  WaitOptions options{.newer_than = arguments.newer_than, .min_rows = arguments.count};
  TD_ASSIGN_OR_RETURN(options.timeout, ParseDuration("--timeout", arguments.timeout));
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict pinned, client.Wait(arguments.name, options));
  TD_ASSIGN_OR_RETURN(Description description, pinned.Describe());
  description.info.name = arguments.name;
  description.info.expires_in = absl::InfiniteDuration();
  return FormatList(arguments, {description.info});
}

absl::StatusOr<std::string> Sample(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict view, ViewOf(client, arguments));
  TD_ASSIGN_OR_RETURN(const Sampled sampled,
                      view.Sample(arguments.count, {.replacement = !arguments.without_replacement,
                                                    .seed = arguments.seed}));
  return SaveAndReport(arguments, sampled.rows);
}

absl::StatusOr<std::string> Take(const Client& client, const Arguments& arguments) {
  TakeOptions options{.save_as = arguments.save_as};
  TD_ASSIGN_OR_RETURN(options.timeout, ParseDuration("--timeout", arguments.timeout));
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict taken,
                      client[arguments.name].Take(arguments.count, options));
  return Report(arguments, {taken});
}

absl::StatusOr<std::string> List(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const std::vector<TensorDictInfo> infos, client.List());
  return FormatList(arguments, infos);
}

absl::StatusOr<std::string> Show(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const bool is_queue, IsQueue(client, arguments.name));
  if (is_queue) return ShowQueue(client, arguments);
  TD_ASSIGN_OR_RETURN(const bool is_weights, IsWeights(client, arguments.name));
  if (is_weights) return ShowWeights(client, arguments);
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict view, ViewOf(client, arguments));
  TD_ASSIGN_OR_RETURN(const Description description, view.Describe());
  Json json = ToJson(description.info);
  Json& entries = json["entries"] = Json::array();
  for (const EntryInfo& entry : description.entries) entries.push_back(ToJson(entry));
  std::string text = FormatTree(description);
  if (description.info.is_replay) {
    TD_ASSIGN_OR_RETURN(const RemoteReplay replay, client.OpenReplay(arguments.name));
    TD_ASSIGN_OR_RETURN(const ReplayCounts counts, replay.Counts());
    json["replay"] = ToJson(counts);
    text += FormatReplay(counts);
  }
  return Output(arguments.json, json, std::move(text));
}

absl::StatusOr<std::string> Head(const Client& client, const Arguments& arguments) {
  const auto limit = arguments.rows.empty() ? std::optional(arguments.head_rows) : std::nullopt;
  TD_ASSIGN_OR_RETURN(RemoteTensorDict view, ViewOf(client, arguments, limit));
  TD_ASSIGN_OR_RETURN(const TensorDictInfo info, view.Stat());
  TD_ASSIGN_OR_RETURN(const RowIndex picked,
                      ParseRows(arguments.rows.empty() ? ":" : arguments.rows));
  if (std::holds_alternative<int64_t>(picked.variant())) {
    view = view.Unsqueeze(0);
  } else if (!info.batch_size.empty()) {
    view = view.Index(Slice{0, arguments.head_rows});
  }
  return FormatSmallRows(arguments.json, view);
}

absl::StatusOr<std::string> Keys(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict view, ViewOf(client, arguments));
  const KeysOptions options{.include_nested = arguments.nested,
                            .leaves_only = arguments.leaves,
                            .is_leaf = IsLeafNonTensor,
                            .sort = arguments.sort};
  TD_ASSIGN_OR_RETURN(const std::vector<NestedKey> keys, view.Keys(options).List());
  Json json = Json::array();
  std::string text;
  for (const NestedKey& key : keys) {
    json.push_back(key.parts());
    absl::StrAppend(&text, FormatKey(key), "\n");
  }
  return Output(arguments.json, json, std::move(text));
}

absl::StatusOr<std::string> SplitKeys(const Client& client, const Arguments& arguments) {
  std::vector<std::string> names;
  std::map<std::string, std::vector<NestedKey>> keys;
  for (const std::string& part : arguments.parts) {
    const size_t equals = part.find('=');
    if (equals == std::string::npos) {
      return Error(Reason::kInvalidValue, "--part expects NEW_NAME=KEY, got ", Quote(part));
    }
    const std::string name = part.substr(0, equals);
    if (!keys.contains(name)) names.push_back(name);
    TD_ASSIGN_OR_RETURN(keys[name].emplace_back(), ParseKey(part.substr(equals + 1)));
  }
  std::vector<KeySet> sets;
  sets.reserve(names.size());
  for (const std::string& name : names) sets.push_back(KeySet::Keys(keys[name]));
  if (arguments.inplace || !arguments.save_as.empty()) {
    names.push_back(arguments.inplace ? arguments.name : arguments.save_as);
  }
  TD_RETURN_IF_ERROR(CheckTargets(client, arguments.name, names));

  // The parts are saved before anything leaves the source, so a failure half way loses nothing.
  const RemoteTensorDict source = client[arguments.name];
  const SplitKeysOptions options{.strict = !arguments.allow_missing};
  TD_ASSIGN_OR_RETURN(std::vector<RemoteTensorDict> parts, source.SplitKeys(sets, options));
  TD_ASSIGN_OR_RETURN(const TensorDictInfo split, parts.back().Stat());
  if (arguments.save_as.empty()) parts.pop_back();
  for (size_t i = 0; i < parts.size(); ++i) {
    TD_ASSIGN_OR_RETURN(parts[i], parts[i].SaveAs(names[i]));
  }
  if (arguments.inplace) {
    TD_RETURN_IF_ERROR(
        source.SplitKeysInPlace(sets, options, {.expected_version = split.version}).status());
    parts.push_back(source);
  }
  return Report(arguments, parts);
}

absl::StatusOr<std::string> UnflattenKeys(const Client& client, const Arguments& arguments) {
  return Rename(client, arguments, &RemoteTensorDict::UnflattenKeys,
                &RemoteTensorDict::UnflattenKeysInPlace);
}

absl::StatusOr<std::string> FlattenKeys(const Client& client, const Arguments& arguments) {
  return Rename(client, arguments, &RemoteTensorDict::FlattenKeys,
                &RemoteTensorDict::FlattenKeysInPlace);
}

absl::StatusOr<std::string> GroupBy(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict view, ViewOf(client, arguments));
  TD_ASSIGN_OR_RETURN(const NestedKey key, ParseKey(arguments.key));
  TD_ASSIGN_OR_RETURN(const RemoteGrouped grouped, view.GroupBy(key));
  if (!arguments.save_as.empty())
    TD_RETURN_IF_ERROR(grouped.groups.rows().SaveAs(arguments.save_as).status());
  const std::vector<NonTensorValue> values = GroupValues(grouped.values);
  const std::vector<int64_t>& offsets = grouped.groups.offsets();
  Json json = Json::array();
  Table table = {{"VALUE", "COUNT", "ROWS"}};
  for (size_t i = 0; i < values.size(); ++i) {
    const int64_t count = offsets[i + 1] - offsets[i];
    json.push_back({{"value", ToJson(values[i])}, {"count", count}, {"start", offsets[i]}});
    table.push_back(
        {values[i].ToString(), absl::StrCat(count), absl::StrCat(offsets[i], ":", offsets[i + 1])});
  }
  return Output(arguments.json, json, FormatTable(table));
}

absl::StatusOr<std::string> Remove(const Client& client, const Arguments& arguments) {
  // As with the shell's rm, one failure does not save the other names.
  std::vector<std::string> failures;
  for (const std::string& name : arguments.names) {
    const absl::Status status = client.Delete(name);
    if (absl::IsUnavailable(status)) return status;
    if (!status.ok()) failures.emplace_back(status.message());
  }
  if (!failures.empty()) return absl::UnknownError(absl::StrJoin(failures, "; "));
  const Json removed =
      arguments.names.size() == 1 ? Json(arguments.names[0]) : Json(arguments.names);
  return Output(arguments.json, {{"removed", removed}}, "");
}

}  // namespace tdserve::cli
