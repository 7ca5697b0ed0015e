#pragma once

#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "core/model/node.h"

namespace tdserve {

// A set of keys, arranged by their names.
class KeyTree {
 public:
  struct Branch;

  // Fails as CheckKey does.
  static absl::StatusOr<KeyTree> Of(const std::vector<NestedKey>& keys);

  void Add(Path path);

  // Whether `path` is one of the keys or lies under one.
  bool Covers(Path path) const;

  // Whether a key ends here.
  bool is_end() const { return is_end_; }

  // In the order in which they were first added.
  const std::vector<Branch>& branches() const { return branches_; }

 private:
  bool is_end_ = false;
  std::vector<Branch> branches_;
  absl::flat_hash_map<std::string, size_t> positions_;
};

struct KeyTree::Branch {
  std::string name;
  KeyTree below;
};

}  // namespace tdserve
