#pragma once

#include <absl/container/flat_hash_map.h>

#include "core/model/node.h"

namespace tdserve {

// Says with what each leaf of a tensordict is padded.
class PaddingByKey {
 public:
  // kKeyNotFound if `options` has a value for a key that `td` lacks, which is likely a typing
  // error.
  static absl::StatusOr<PaddingByKey> Of(const PadOptions& options, const TensorDict& td);

  // The side and the value for this leaf.
  PadOptions For(Path path) const;

 private:
  PadOptions otherwise_;
  absl::flat_hash_map<NestedKey, double> values_;
};

}  // namespace tdserve
