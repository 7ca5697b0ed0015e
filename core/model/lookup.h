#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/model/node.h"

// Finding entries through lazy stacks.

namespace tdserve {

// What a key names: one entry or, past a lazy stack, one Found per member. It points into the
// TensorDict that was searched.
struct Found {
  const Value* entry = nullptr;
  const TensorDict* stack = nullptr;
  std::vector<Found> members;

  const Value& first() const { return entry != nullptr ? *entry : members.front().first(); }

  template <typename Visit>
  void ForEachEntry(const Visit& visit) const {
    if (entry != nullptr) visit(*entry);
    for (const Found& member : members) member.ForEachEntry(visit);
  }

  // Whether `test` holds for the kind of every entry.
  bool All(bool (*test)(Kind)) const;
};

// Nothing if the key is missing, from any member of a lazy stack included. If a tensor is in the
// way, `names_left` is set to the number of names after it.
std::optional<Found> Find(const TensorDict& td, Path path, size_t* names_left = nullptr);

// kKeyNotFound, listing the names that `td` has where the key's path ends. The first `skipped`
// names of the key lead to `td`.
absl::Status KeyNotFound(const NestedKey& key, const TensorDict& td, size_t skipped = 0);

// kInvalidValue, for a key of which Find has left that many names.
absl::Status RunsThroughTensor(const NestedKey& key, size_t names_left);

enum class Presence : uint8_t { kNowhere, kSomeMembers, kEverywhere };
Presence PresenceOf(const TensorDict& td, Path path);

// The top-level names; for a lazy stack, those that all members have, in the first one's order.
std::vector<std::string> SharedNames(const TensorDict& td);

// Whether the members of every lazy stack in `td` hold the same keys, counting the entries for
// which `counts` is true.
bool MembersShareKeys(const TensorDict& td, bool (*counts)(Kind) = IsLeafNonTensor);

// Whether all members of a lazy stack are dense, with one tree of keys and batch ranks, so that an
// operation on keys works on all if it works on one. Only the first call takes time for each
// member.
bool MembersAreAlike(const TensorDict& stack);

// The entry as Describe reports it, without its key.
EntryInfo InfoOf(const Found& found);

// The tensordict, or the lazy stack of the members' tensordicts. kIncompatible if their batch
// ranks differ.
absl::StatusOr<TensorDict> AsTensorDict(const Found& found);

}  // namespace tdserve
