#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "tdserve/tensor_dict.h"

namespace tdserve {

// Writes `td`, from any device, as a safetensors file that any reader of that format can open.
// A manifest in its metadata keeps what the format lacks. The file appears whole and durable, or
// what was at `path` stays.
absl::Status SaveSafetensors(const TensorDict& td, const std::filesystem::path& path);

// Reads a file of SaveSafetensors as it was saved, and any other safetensors file as a flat
// TensorDict without batch dimensions, in the order of its names. kMalformed, naming the file, if
// it is cut off, damaged or of a newer format.
absl::StatusOr<TensorDict> LoadSafetensors(const std::filesystem::path& path,
                                           c10::Device device = c10::kCPU);

}  // namespace tdserve
