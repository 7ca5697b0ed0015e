#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "tdserve/client.h"

// How tdctl writes things for people and, as JSON, for scripts. Users' text never reaches a
// terminal with control characters in it.

namespace tdserve::cli {

using Json = nlohmann::ordered_json;

// A key is its names joined by "/" or, for names that this cannot express, a JSON array.
absl::StatusOr<NestedKey> ParseKey(const std::string& text);
std::string FormatKey(const NestedKey& key);

// What a command prints.
std::string Output(bool as_json, const Json& json, std::string text);

// Columns padded to their widest cell.
using Table = std::vector<std::vector<std::string>>;
std::string FormatTable(const Table& rows);

// "[8, *]" and "jagged int64".
std::string FormatSizes(const Shape& shape);
std::string FormatType(const EntryInfo& entry);

std::string FormatTree(const Description& description);

Json ToJson(const TensorDictInfo& info);
Json ToJson(const EntryInfo& entry);

Json ToJson(const ReplayCounts& counts);
std::string FormatReplay(const ReplayCounts& counts);

// "4m59s", or "-" for a name that does not expire.
std::string FormatExpiry(const TensorDictInfo& info);

// In queue_commands.cc. The text is a line on the queue and one on each consumer.
Json ToJson(const std::string& name, const QueueCounts& counts);
std::string FormatQueue(const std::string& name, const QueueCounts& counts);

// In render_values.cc.

Json ToJson(const NonTensorValue& value);

// What a command prints for the values of each row. A tensordict without rows counts as one.
std::string FormatRows(bool as_json, const TensorDict& td);

// As FormatRows. It refuses to download more than a person could want to read.
absl::StatusOr<std::string> FormatSmallRows(bool as_json, const RemoteTensorDict& view);

// The `values` of a GroupBy, one per group.
std::vector<NonTensorValue> GroupValues(const Value& values);

}  // namespace tdserve::cli
