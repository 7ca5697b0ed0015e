#pragma once

#include <absl/functional/function_ref.h>

#include "core/model/rows.h"

namespace tdserve {

// TensorDict::GroupBy, reading only the key from `td` and leaving the gathering to `gather`.
absl::StatusOr<Grouped> GroupWith(const TensorDict& td, const NestedKey& key,
                                  absl::FunctionRef<absl::StatusOr<TensorDict>(Rows&)> gather);

}  // namespace tdserve
