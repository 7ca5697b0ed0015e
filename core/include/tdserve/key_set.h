#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "tdserve/entry_info.h"
#include "tdserve/nested_key.h"

namespace tdserve {

// The entries that one part of SplitKeys takes.
//
//   KeySet::Keys({"obs", {"next", "obs"}})
//   KeySet::Rename({{"reward", "r"}, {NestedKey{"next", "done"}, "done"}})
//   KeySet::Where([](const EntryInfo& leaf) { return leaf.dtype == at::kBool; })
class KeySet {
 public:
  struct Move {
    NestedKey from;
    NestedKey to;
  };
  using Predicate = std::function<bool(const EntryInfo&)>;

  // These entries, under the same keys.
  static KeySet Keys(std::initializer_list<NestedKey> keys);
  static KeySet Keys(const std::vector<NestedKey>& keys);

  // These entries, under new keys.
  static KeySet Rename(std::vector<Move> moves);

  // Every tensor leaf that no earlier set took and for which `predicate` is true. It is called
  // once per such leaf, in the calling thread.
  static KeySet Where(Predicate predicate);

  const std::vector<Move>& moves() const { return moves_; }
  bool renames() const { return renames_; }
  const Predicate& predicate() const { return predicate_; }

 private:
  KeySet() = default;

  std::vector<Move> moves_;
  bool renames_ = false;
  Predicate predicate_;
};

}  // namespace tdserve
