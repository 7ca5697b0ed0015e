#pragma once

#include <string_view>

#include "tdserve/tensor_dict.h"

namespace tdserve {

// `source` with the changes that were made to `edited`, which began as its unflattened, or its
// flattened, form. Entries that were there keep their keys and places; new ones are flattened, or
// unflattened, and go last.
absl::StatusOr<TensorDict> WriteBackUnflattened(const TensorDict& source, const TensorDict& edited,
                                                std::string_view separator);
absl::StatusOr<TensorDict> WriteBackFlattened(const TensorDict& source, const TensorDict& edited,
                                              std::string_view separator);

}  // namespace tdserve
