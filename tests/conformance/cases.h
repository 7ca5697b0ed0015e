#pragma once

#include <vector>

#include <nlohmann/json.hpp>

#include "tdserve/tensor_dict.h"

// Reads cases.jsonl, whose format README.md describes. Functions throw on anything unexpected.

namespace tdserve {

using Json = nlohmann::json;

const std::vector<Json>& ConformanceCases();

NestedKey ParseKey(const Json& key);
Value ParseNode(const Json& node);
KeySet ParseKeySet(const Json& set);
KeysOptions ParseKeysOptions(const Json& args);
absl::StatusOr<GetOptions> ParseGetOptions(const Json& args);
RowIndex ParseRowIndex(const Json& args);

// The Python exception that stands for a failure.
std::string ExceptionOf(const absl::Status& status);

}  // namespace tdserve
