#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "tdserve/entry_info.h"
#include "tdserve/nested_key.h"

namespace tdserve {

// Says which entries go to one part of SplitKeys. A set lists keys, lists keys with a new key for
// each, or holds a predicate:
//
//   KeySet::Keys({"obs", {"next", "obs"}})
//   KeySet::Rename({{"reward", "r"}, {NestedKey{"next", "done"}, "done"}})
//   KeySet::Where([](const EntryInfo& leaf) { return leaf.dtype == at::kBool; })
//
// A set has moves or a predicate, never both. Its keys are not checked until SplitKeys runs. No
// method changes the object, so many threads may share one if its predicate allows that.
class KeySet {
 public:
  struct Move {
    NestedKey from;  // The entry's key in the source.
    NestedKey to;    // Its key in the part.
  };
  using Predicate = std::function<bool(const EntryInfo&)>;

  // Takes these entries, in this order, and keeps their keys. A repeated key counts once.
  static KeySet Keys(std::initializer_list<NestedKey> keys);
  static KeySet Keys(const std::vector<NestedKey>& keys);

  // Takes these entries, and gives each a new key. If several have the same new key, the last wins.
  static KeySet Rename(std::vector<Move> moves);

  // Takes every tensor and jagged tensor, at any depth, that no earlier set took and for which
  // `predicate` is true. The predicate is called once for each candidate, in the thread that calls
  // SplitKeys. It never sees tensordicts or non-tensor data.
  static KeySet Where(Predicate predicate);

  // The listed keys. For a set from Keys, `to` equals `from`. Empty for a set from Where.
  const std::vector<Move>& moves() const { return moves_; }
  // Whether the set came from Rename.
  bool renames() const { return renames_; }
  // Empty unless the set came from Where.
  const Predicate& predicate() const { return predicate_; }

 private:
  KeySet() = default;

  std::vector<Move> moves_;
  bool renames_ = false;
  Predicate predicate_;
};

}  // namespace tdserve
