#include "core/ops/split_keys.h"

#include <algorithm>

#include <absl/container/flat_hash_map.h>

#include "core/model/stacking.h"
#include "core/ops/key_tree.h"

namespace tdserve {
namespace {

// The tensordicts of `source`, with those of its leaves that `kept` still has; none if it is null.
TensorDict KeepStructure(const TensorDict& source, const TensorDict* kept) {
  Node node = HeaderOf(source);
  for (size_t i = 0; i < source.members().size(); ++i) {
    node.members.push_back(
        KeepStructure(source.members()[i], kept != nullptr ? &kept->members()[i] : nullptr));
  }
  for (const auto& [name, value] : EntriesOf(source).items()) {
    const Value* left = kept != nullptr ? EntriesOf(*kept).Find(name) : nullptr;
    if (const auto* nested = value.get_if<TensorDict>()) {
      node.entries.Put(
          name, KeepStructure(*nested, left != nullptr ? left->get_if<TensorDict>() : nullptr));
    } else if (left != nullptr) {
      node.entries.Put(name, value);
    }
  }
  return Access::Make(std::move(node));
}

// Removes the nested tensordicts that hold no leaf. Returns whether `td` holds one.
bool Prune(TensorDict& td) {
  Node& node = Access::Write(td);
  bool has_leaf = false;
  for (TensorDict& member : node.members) has_leaf = Prune(member) || has_leaf;
  std::vector<std::string> empty;
  for (auto& [name, value] : node.entries.items()) {
    auto* nested = value.get_if<TensorDict>();
    if (nested != nullptr && !Prune(*nested)) empty.push_back(name);
  }
  for (const std::string& name : empty) node.entries.Take(name);
  return has_leaf || !node.entries.empty();
}

// The number of names that lead from the dense `td` to the first lazy stack that holds the entry at
// `path`; 0 if there is none.
size_t NamesToStack(const TensorDict& td, Path path) {
  const TensorDict* holder = &td;
  for (size_t depth = 1; depth < path.size(); ++depth) {
    const Value* value = EntriesOf(*holder).Find(path[depth - 1]);
    holder = value != nullptr ? value->get_if<TensorDict>() : nullptr;
    if (holder == nullptr) break;
    if (holder->is_lazy_stack()) return depth;
  }
  return 0;
}

// The tensordict at `path`, through dense tensordicts only; null if there is none.
TensorDict* MutableNested(TensorDict& td, Path path) {
  if (path.empty()) return &td;
  Value* value = Access::Write(td).entries.Find(path[0]);
  auto* nested = value != nullptr ? value->get_if<TensorDict>() : nullptr;
  return nested != nullptr ? MutableNested(*nested, path.subspan(1)) : nullptr;
}

bool StackedAlike(const TensorDict& a, const TensorDict& b) {
  if (a.is_lazy_stack() != b.is_lazy_stack()) return false;
  return a.stack_dim() == b.stack_dim() && a.members().size() == b.members().size();
}

// Whether the entry lies in a nested lazy stack and cannot leave it as one stacked value.
bool MustStayLazy(const TensorDict& td, Path path) {
  if (td.is_lazy_stack()) {
    return std::ranges::any_of(
        td.members(), [&](const TensorDict& member) { return MustStayLazy(member, path); });
  }
  if (NamesToStack(td, path) == 0) return false;
  const std::optional<Found> found = Find(td, path);
  return found ? !CanStack(*found) : PresenceOf(td, path) == Presence::kSomeMembers;
}

// Moves the entries of one set from the remainder to its part.
class Mover {
 public:
  Mover(const KeySet& set, const TensorDict& rest)
      : renames_(set.renames()),
        keep_stacks_(std::ranges::any_of(set.moves(), [&](const KeySet::Move& move) {
          return MustStayLazy(rest, move.from.parts());
        })) {}

  absl::Status Move(TensorDict& rest, Path from, TensorDict& part, Path to) const {
    if (rest.is_lazy_stack() && StackedAlike(rest, part))
      return MoveInMembers(rest, from, part, to);

    const size_t depth = NamesToStack(rest, from);
    if (depth > 0 && to.size() > depth && to.first(depth) == from.first(depth)) {
      TensorDict& stack = *MutableNested(rest, from.first(depth));
      if (keep_stacks_ && PresenceOf(part, to.first(depth)) == Presence::kNowhere) {
        TD_RETURN_IF_ERROR(SetEntry(part, to.first(depth), EmptyLike(stack)));
      }
      TensorDict* target = MutableNested(part, to.first(depth));
      if (target != nullptr && StackedAlike(stack, *target)) {
        return MoveInMembers(stack, from.subspan(depth), *target, to.subspan(depth));
      }
    }
    const std::optional<Found> found = Find(rest, from);
    if (!found || !CanStack(*found)) {
      return Error(Reason::kIncompatible,
                   "the members differ here, so the entry cannot be moved out of its lazy stack");
    }
    TD_ASSIGN_OR_RETURN(Value value, Materialize(*found));
    EraseEntry(rest, from);
    return Place(part, to, std::move(value));
  }

 private:
  absl::Status MoveInMembers(TensorDict& rest, Path from, TensorDict& part, Path to) const {
    std::vector<TensorDict>& sources = Access::Write(rest).members;
    std::vector<TensorDict>& targets = Access::Write(part).members;
    for (size_t i = 0; i < sources.size(); ++i) {
      if (PresenceOf(sources[i], from) == Presence::kNowhere) continue;
      TD_RETURN_IF_ERROR(Move(sources[i], from, targets[i], to));
    }
    return absl::OkStatus();
  }

  absl::Status Place(TensorDict& part, Path to, Value value) const {
    // A list that names a child and then its parent must not lose the child.
    auto* nested = value.get_if<TensorDict>();
    if (const TensorDict* earlier =
            nested != nullptr && !renames_ ? MutableNested(part, to) : nullptr) {
      TensorDict leaves = *earlier;
      if (Prune(leaves)) TD_RETURN_IF_ERROR(nested->Update(leaves));
    }
    return SetEntry(part, to, std::move(value));
  }

  bool renames_;
  bool keep_stacks_;
};

// As in a Python dict, a repeated key keeps its first place and its last target.
std::vector<const KeySet::Move*> WithoutRepeats(const std::vector<KeySet::Move>& moves) {
  std::vector<const KeySet::Move*> distinct;
  absl::flat_hash_map<Path, size_t> positions(moves.size());
  for (const KeySet::Move& move : moves) {
    const auto [position, added] = positions.try_emplace(move.from.parts(), distinct.size());
    if (added) distinct.emplace_back();
    distinct[position->second] = &move;
  }
  return distinct;
}

absl::Status TakeSet(const KeySet& set, const SplitKeysOptions& options, TensorDict& rest,
                     TensorDict& part) {
  for (const auto& [from, to] : set.moves()) {
    TD_RETURN_IF_ERROR(CheckKey(from));
    TD_RETURN_IF_ERROR(CheckKey(to));
  }
  const Mover mover(set, rest);
  for (const KeySet::Move* move : WithoutRepeats(set.moves())) {
    const auto& [from, to] = *move;
    const Presence presence = PresenceOf(rest, from.parts());
    if (presence == Presence::kEverywhere ||
        (presence == Presence::kSomeMembers && options.strict)) {
      const absl::Status status = mover.Move(rest, from.parts(), part, to.parts());
      if (!status.ok()) return WithContext(status, absl::StrCat("key ", from));
    } else if (options.strict) {
      return KeyNotFound(from, rest);
    } else if (!options.default_value.is_none() &&
               PresenceOf(part, to.parts()) == Presence::kNowhere) {
      TD_RETURN_IF_ERROR(part.Set(to, options.default_value));
    }
  }
  return absl::OkStatus();
}

}  // namespace

KeySet KeySet::Keys(std::initializer_list<NestedKey> keys) { return Keys(std::vector(keys)); }

KeySet KeySet::Keys(const std::vector<NestedKey>& keys) {
  KeySet set;
  set.moves_.reserve(keys.size());
  for (const NestedKey& key : keys) set.moves_.push_back({key, key});
  return set;
}

KeySet KeySet::Rename(std::vector<Move> moves) {
  KeySet set;
  set.moves_ = std::move(moves);
  set.renames_ = true;
  return set;
}

KeySet KeySet::Where(Predicate predicate) {
  KeySet set;
  set.predicate_ = std::move(predicate);
  return set;
}

bool HasPredicate(const std::vector<KeySet>& sets) {
  return std::ranges::any_of(sets, [](const KeySet& set) { return set.predicate() != nullptr; });
}

std::vector<KeySet> ResolvePredicates(const std::vector<KeySet>& sets,
                                      const std::vector<EntryInfo>& entries) {
  std::vector<KeySet> resolved = sets;
  KeyTree taken;
  for (KeySet& set : resolved) {
    if (set.predicate()) {
      std::vector<NestedKey> keys;
      for (const EntryInfo& entry : entries) {
        if (IsTensor(entry.kind) && !taken.Covers(entry.key.parts()) && set.predicate()(entry)) {
          keys.push_back(entry.key);
        }
      }
      set = KeySet::Keys(keys);
    }
    for (const KeySet::Move& move : set.moves()) {
      if (CheckKey(move.from).ok()) taken.Add(move.from.parts());
    }
  }
  return resolved;
}

absl::StatusOr<std::vector<TensorDict>> TensorDict::SplitKeys(
    const std::vector<KeySet>& sets) const {
  return SplitKeys(sets, {});
}

absl::StatusOr<std::vector<TensorDict>> TensorDict::SplitKeys(
    const std::vector<KeySet>& sets, const SplitKeysOptions& options) const {
  if (HasPredicate(sets)) return SplitKeys(ResolvePredicates(sets, Describe()), options);
  const TensorDict blank =
      options.reproduce_struct ? KeepStructure(*this, nullptr) : EmptyLike(*this);
  TensorDict rest(node_);
  std::vector<TensorDict> parts;
  for (const KeySet& set : sets) {
    TD_RETURN_IF_ERROR(TakeSet(set, options, rest, parts.emplace_back(blank)));
  }
  if (options.reproduce_struct) {
    rest = KeepStructure(*this, &rest);
  } else {
    Prune(rest);
  }
  parts.push_back(std::move(rest));
  return parts;
}

absl::StatusOr<std::vector<TensorDict>> TensorDict::SplitKeysInPlace(
    const std::vector<KeySet>& sets) {
  return SplitKeysInPlace(sets, {});
}

absl::StatusOr<std::vector<TensorDict>> TensorDict::SplitKeysInPlace(
    const std::vector<KeySet>& sets, const SplitKeysOptions& options) {
  TD_RETURN_IF_ERROR(CheckUnlocked(*this));
  TD_ASSIGN_OR_RETURN(std::vector<TensorDict> parts, SplitKeys(sets, options));
  *this = parts.back();
  return parts;
}

}  // namespace tdserve
