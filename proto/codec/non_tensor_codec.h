#pragma once

#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/status/statusor.h>

#include "tdserve/non_tensor.h"

namespace tdserve {

// The values of `column`, one instance after another, as the bytes of a v1::NonTensorList on the
// host. kInvalidValue for text that is not UTF-8; kLimitExceeded past 30 levels or 2 GiB.
absl::StatusOr<at::Tensor> EncodeNonTensors(absl::Span<const NonTensor* const> column);

absl::StatusOr<std::vector<NonTensorValue>> DecodeNonTensors(const at::Tensor& bytes);

}  // namespace tdserve
