#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/file.h"
#include "tdserve/safetensors.h"

// SaveSafetensors and LoadSafetensors, for a caller that must know that it gets the same file back.
// A file's seal is the checksum of its manifest, which holds the checksums of all else.

namespace tdserve {

struct SealOptions {
  File::Durable durable = File::Durable::kNow;
  bool ties = false;  // Saves tied weights once, which other readers of the format would miss.
  FileMetadata metadata;
};

absl::StatusOr<std::string> SaveSealed(const TensorDict& td, const std::filesystem::path& path,
                                       const SealOptions& options);

absl::StatusOr<TensorDict> LoadSealed(const std::filesystem::path& path, c10::Device device,
                                      std::optional<std::string_view> seal);

// LoadSafetensorsMetadata for a single file.
absl::StatusOr<FileMetadata> LoadMetadataOfFile(const std::filesystem::path& path);

}  // namespace tdserve
