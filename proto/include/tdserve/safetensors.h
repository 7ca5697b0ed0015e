#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <absl/status/statusor.h>

#include "tdserve/tensor_dict.h"

namespace tdserve {

// The free text in a safetensors header, under "__metadata__".
using FileMetadata = std::map<std::string, std::string>;

// Writes `td`, whose tensors may be on any device, to a standard safetensors file. That format has
// only flat names and tensors, so a manifest in the file's metadata records the rest, such as the
// nesting, the batch sizes and checksums. docs/files.md describes it.
//
// The data goes to a temporary file that is then renamed, so `path` never holds a partial file.
// When the call succeeds, the file has been synced to disk.
//
// Fails with kInvalidValue if `path` exists and is not a regular file, and with kLimitExceeded if
// there are too many entries for a safetensors header. An error of the file system has the status
// code that matches its errno, and no Reason. Every message names the file.
absl::Status SaveSafetensors(const TensorDict& td, const std::filesystem::path& path);

// Likewise, and adds `metadata` to the header. Fails with kInvalidValue if its text is not UTF-8,
// or if a key is "tdserve" or "tdserve_checksum".
absl::Status SaveSafetensors(const TensorDict& td, const std::filesystem::path& path,
                             const FileMetadata& metadata);

// Reads a safetensors file, and puts its tensors on `device`. A file written by SaveSafetensors
// comes back as it was saved. Any other file gives a flat TensorDict with no batch dimensions,
// whose entries are sorted by name. A path that ends in ".index.json" is the index of a sharded
// model, and gives the tensors of all its shards in the same way.
//
// Fails with kMalformed if the file is truncated, is damaged or has a newer manifest than this
// release reads, and with kInvalidValue if it is not a regular file. Errors of the file system are
// reported as by SaveSafetensors.
absl::StatusOr<TensorDict> LoadSafetensors(const std::filesystem::path& path,
                                           c10::Device device = c10::kCPU);

// Reads only the metadata of a file, or of all the shards of an index. It leaves out what
// SaveSafetensors always writes: the manifest, and the format "pt". Fails as LoadSafetensors does.
absl::StatusOr<FileMetadata> LoadSafetensorsMetadata(const std::filesystem::path& path);

}  // namespace tdserve
