#include "core/base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include <absl/strings/str_split.h>

namespace tdserve {
namespace {

// A container may see the path that its group has on the host, while that group is mounted as the
// top. So folders may be missing, and the top always counts.
int64_t LowestOnPath(std::filesystem::path folder, const std::filesystem::path& group,
                     const char* file) {
  int64_t lowest = INT64_MAX;
  for (const std::filesystem::path& name : "." / group.relative_path()) {
    folder /= name;
    // Without a limit, version 2 has the word "max".
    if (int64_t limit = 0; std::ifstream(folder / file) >> limit) lowest = std::min(lowest, limit);
  }
  return lowest;
}

}  // namespace

int64_t CgroupMemoryLimit(const std::filesystem::path& root) {
  std::string group_v1;
  std::string group_v2;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // A number, the controllers of a version 1 hierarchy, and the path.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    if (fields[1].empty()) group_v2 = fields[2];
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (std::ranges::count(controllers, "memory") > 0) group_v1 = fields[2];
  }
  return std::min(LowestOnPath(root / "sys/fs/cgroup", group_v2, "memory.max"),
                  LowestOnPath(root / "sys/fs/cgroup/memory", group_v1, "memory.limit_in_bytes"));
}

}  // namespace tdserve
