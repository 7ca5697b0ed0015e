#pragma once

#include <string>

#include "tdserve/safetensors.h"

// The FILE of a command: a path, or "-" for standard input or output.

namespace tdserve::cli {

inline bool IsStandardStream(const std::string& file) { return file == "-"; }

struct Loaded {
  TensorDict td;
  FileMetadata metadata;
};

absl::StatusOr<Loaded> Load(const std::string& file);

absl::Status Save(const TensorDict& td, const FileMetadata& metadata, const std::string& file);

}  // namespace tdserve::cli
