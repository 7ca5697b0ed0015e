// Select and Exclude, and the KeyTree that they walk.

#include "core/model/lookup.h"
#include "core/ops/key_tree.h"

namespace tdserve {
namespace {

absl::StatusOr<TensorDict> SelectTree(const TensorDict& td, const KeyTree& keys, bool strict,
                                      std::vector<std::string>& path) {
  if (td.is_lazy_stack()) {
    return MapMembers(
        td, [&](const TensorDict& member) { return SelectTree(member, keys, strict, path); });
  }
  Node node = HeaderOf(td);
  for (const auto& [name, below] : keys.branches()) {
    path.push_back(name);
    const Value* value = EntriesOf(td).Find(name);
    const auto* nested = value != nullptr ? value->get_if<TensorDict>() : nullptr;
    const bool deeper = !below.branches().empty();
    if (strict && (value == nullptr || (deeper && nested == nullptr))) {
      const size_t depth = path.size() - 1;
      if (value != nullptr) path.push_back(below.branches().front().name);
      return KeyNotFound(KeyOf(path), td, depth);
    }
    if (nested != nullptr && deeper) {
      TD_ASSIGN_OR_RETURN(TensorDict part, SelectTree(*nested, below, strict, path));
      node.entries.Put(name, std::move(part));
    }
    if (value != nullptr && below.is_end()) node.entries.Put(name, *value);
    path.pop_back();
  }
  return Access::Make(std::move(node));
}

}  // namespace

absl::StatusOr<KeyTree> KeyTree::Of(const std::vector<NestedKey>& keys) {
  KeyTree tree;
  for (const NestedKey& key : keys) {
    TD_RETURN_IF_ERROR(CheckKey(key));
    tree.Add(key.parts());
  }
  return tree;
}

void KeyTree::Add(Path path) {
  if (path.empty()) {
    is_end_ = true;
    return;
  }
  const auto [position, added] = positions_.try_emplace(path[0], branches_.size());
  if (added) branches_.push_back({.name = path[0]});
  branches_[position->second].below.Add(path.subspan(1));
}

bool KeyTree::Covers(Path path) const {
  if (is_end_ || path.empty()) return is_end_;
  const auto position = positions_.find(path[0]);
  return position != positions_.end() && branches_[position->second].below.Covers(path.subspan(1));
}

absl::StatusOr<TensorDict> TensorDict::Select(const std::vector<NestedKey>& keys,
                                              SelectOptions options) const {
  TD_ASSIGN_OR_RETURN(const KeyTree tree, KeyTree::Of(keys));
  std::vector<std::string> path;
  return SelectTree(*this, tree, options.strict, path);
}

absl::StatusOr<TensorDict> TensorDict::Exclude(const std::vector<NestedKey>& keys) const {
  TensorDict rest(node_);
  for (const NestedKey& key : keys) {
    TD_RETURN_IF_ERROR(CheckKey(key));
    EraseEntry(rest, key.parts());
  }
  return rest;
}

}  // namespace tdserve
