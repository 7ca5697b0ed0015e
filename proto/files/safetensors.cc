// The public functions for files, and the index that makes one model of several.

#include "tdserve/safetensors.h"

#include <algorithm>
#include <vector>

#include "core/base/text.h"
#include "core/model/node.h"
#include "proto/files/json.h"
#include "proto/files/sealed_file.h"

namespace tdserve {
namespace {

using Shards = std::map<std::filesystem::path, std::vector<std::string>>;

// A model with a hundred thousand tensors has an index of about 10 MB.
constexpr int64_t kMaxIndexBytes = 100'000'000;

bool IsIndex(const std::filesystem::path& path) { return path.native().ends_with(".index.json"); }

// Each shard's path, with the tensors that the index expects there.
absl::StatusOr<Shards> ReadIndex(const std::filesystem::path& path) {
  TD_ASSIGN_OR_RETURN(const std::string text, File::Read(path, kMaxIndexBytes));
  TD_ASSIGN_OR_RETURN(const nlohmann::json index, ParseObject(text, "the index"));
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object())
    return Malformed(R"(the index has no "weight_map")");
  Shards shards;
  for (const auto& [name, value] : weight_map->items()) {
    const std::filesystem::path file = value.is_string() ? value.get<std::string>() : "";
    // A downloaded index must not get the user's other files uploaded.
    if (file.empty() || file.is_absolute() || std::ranges::count(file, "..") > 0 ||
        file.native().find('\0') != std::string::npos) {
      return Malformed("the shard of tensor ", Quote(name), " is no file in the index's folder");
    }
    shards[path.parent_path() / file.lexically_normal()].push_back(name);
  }
  return shards;
}

absl::StatusOr<TensorDict> LoadShards(const std::filesystem::path& path, c10::Device device) {
  TD_ASSIGN_OR_RETURN(const Shards shards, ReadIndex(path));
  // Reading the headers finds a shard that is missing before gigabytes of the others are read.
  for (const auto& [file, names] : shards) TD_RETURN_IF_ERROR(LoadMetadataOfFile(file).status());
  std::map<std::string, Value> tensors;
  for (const auto& [file, names] : shards) {
    TD_ASSIGN_OR_RETURN(const TensorDict shard, LoadSealed(file, device, std::nullopt));
    for (const std::string& name : names) {
      if (EntriesOf(shard).Find(name) == nullptr)
        return Malformed("tensor ", Quote(name), " is not in its shard, ", Escape(file.string()));
    }
    for (const auto& [name, value] : EntriesOf(shard).items()) {
      if (!tensors.emplace(name, value).second)
        return Malformed("tensor ", Quote(name), " is in two shards");
    }
  }
  return TensorDict::FromEntries({tensors.begin(), tensors.end()}, {}, {.device = device});
}

absl::StatusOr<FileMetadata> LoadMetadataOfShards(const std::filesystem::path& path) {
  TD_ASSIGN_OR_RETURN(const Shards shards, ReadIndex(path));
  FileMetadata all;
  for (const auto& [file, names] : shards) {
    TD_ASSIGN_OR_RETURN(FileMetadata own, LoadMetadataOfFile(file));
    all.merge(own);
  }
  return all;
}

}  // namespace

absl::Status SaveSafetensors(const TensorDict& td, const std::filesystem::path& path) {
  return SaveSafetensors(td, path, {});
}

absl::Status SaveSafetensors(const TensorDict& td, const std::filesystem::path& path,
                             const FileMetadata& metadata) {
  return SaveSealed(td, path, {.metadata = metadata}).status();
}

absl::StatusOr<TensorDict> LoadSafetensors(const std::filesystem::path& path, c10::Device device) {
  if (!IsIndex(path)) return LoadSealed(path, device, std::nullopt);
  return WithContext(LoadShards(path, device), Escape(path.string()));
}

absl::StatusOr<FileMetadata> LoadSafetensorsMetadata(const std::filesystem::path& path) {
  if (!IsIndex(path)) return LoadMetadataOfFile(path);
  return WithContext(LoadMetadataOfShards(path), Escape(path.string()));
}

}  // namespace tdserve
