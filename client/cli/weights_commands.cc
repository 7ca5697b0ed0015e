// tdctl's commands for published weights. `get` saves a version.

#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/cli/render.h"
#include "core/base/errors.h"
#include "core/base/text.h"

namespace tdserve::cli {

absl::StatusOr<std::string> Versions(const Client& client, const Arguments& arguments) {
  TD_ASSIGN_OR_RETURN(const std::vector<WeightsVersion> versions, client.Versions(arguments.name));
  Json json = Json::array();
  Table table = {{"VERSION", "PUBLISHED", "KEYS", "SIZE"}};
  for (const WeightsVersion& kept : versions) {
    const std::string published =
        absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", kept.published, absl::UTCTimeZone());
    json.push_back({{"version", kept.version},
                    {"published", published},
                    {"key_count", kept.key_count},
                    {"tensor_bytes", kept.tensor_bytes}});
    table.push_back({absl::StrCat(kept.version), published, absl::StrCat(kept.key_count),
                     FormatBytes(kept.tensor_bytes)});
  }
  return Output(arguments.json, json, FormatTable(table));
}

}  // namespace tdserve::cli
