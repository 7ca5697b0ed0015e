#pragma once

#include <cstdint>
#include <filesystem>

namespace tdserve {

// The lowest memory limit of this process's control group and those above it, in either version of
// cgroups; INT64_MAX if there is none. `root` is the folder that holds proc and sys.
int64_t CgroupMemoryLimit(const std::filesystem::path& root);

}  // namespace tdserve
