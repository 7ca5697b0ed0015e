#include "core/model/lookup.h"

#include <algorithm>

#include "core/base/shape.h"
#include "core/base/text.h"

namespace tdserve {
namespace {

// Whether each entry of `td` that counts is also in `reference`, in every member.
bool AllPresentIn(const TensorDict& td, const TensorDict& reference, bool (*counts)(Kind),
                  std::vector<std::string>& path) {
  for (const TensorDict& member : td.members()) {
    if (!AllPresentIn(member, reference, counts, path)) return false;
  }
  for (const auto& [name, value] : EntriesOf(td).items()) {
    path.push_back(name);
    const auto* nested = value.get_if<TensorDict>();
    const bool present = nested != nullptr ? AllPresentIn(*nested, reference, counts, path)
                                           : !counts(value.kind()) || PresenceOf(reference, path) ==
                                                                          Presence::kEverywhere;
    path.pop_back();
    if (!present) return false;
  }
  return true;
}

const TensorDict& FirstDense(const TensorDict& td) {
  return td.members().empty() ? td : FirstDense(td.members().front());
}

bool AreAlike(const TensorDict& a, const TensorDict& b) {
  if (a.is_lazy_stack() || b.is_lazy_stack() || a.batch_dims() != b.batch_dims() ||
      EntriesOf(a).size() != EntriesOf(b).size()) {
    return false;
  }
  return std::ranges::all_of(EntriesOf(a).items(), [&](const EntryMap::Item& item) {
    const Value* other = EntriesOf(b).Find(item.name);
    if (other == nullptr || other->kind() != item.value.kind()) return false;
    const auto* nested = other->get_if<TensorDict>();
    return nested == nullptr || AreAlike(item.value.get<TensorDict>(), *nested);
  });
}

// torch cannot promote the wide unsigned, float8 and float4 dtypes.
c10::ScalarType PromoteIfPossible(c10::ScalarType a, c10::ScalarType b) {
  const auto promotes = [](c10::ScalarType dtype) {
    return dtype != c10::ScalarType::Undefined && !c10::isFloat8Type(dtype) &&
           dtype != c10::ScalarType::Float4_e2m1fn_x2 && !c10::isBarebonesUnsignedType(dtype);
  };
  return a != b && promotes(a) && promotes(b) ? c10::promoteTypes(a, b) : a;
}

}  // namespace

bool Found::All(bool (*test)(Kind)) const {
  if (entry != nullptr) return test(entry->kind());
  return std::ranges::all_of(members, [&](const Found& member) { return member.All(test); });
}

std::optional<Found> Find(const TensorDict& td, Path path, size_t* names_left) {
  if (td.is_lazy_stack()) {
    if (td.members().empty()) return std::nullopt;
    Found found{.stack = &td};
    found.members.reserve(td.members().size());
    for (const TensorDict& member : td.members()) {
      std::optional<Found> in_member = Find(member, path, names_left);
      if (!in_member) return std::nullopt;
      found.members.push_back(*std::move(in_member));
    }
    return found;
  }
  const Value* value = EntriesOf(td).Find(path[0]);
  if (value == nullptr) return std::nullopt;
  if (path.size() == 1) return Found{.entry = value};
  if (const auto* nested = value->get_if<TensorDict>()) {
    return Find(*nested, path.subspan(1), names_left);
  }
  if (names_left != nullptr && IsTensor(value->kind())) *names_left = path.size() - 1;
  return std::nullopt;
}

absl::Status KeyNotFound(const NestedKey& key, const TensorDict& td, size_t skipped) {
  if (skipped + 1 < key.size()) {
    const std::optional<Found> found = Find(td, Path(key.parts()).subspan(skipped, 1));
    if (found && found->All(IsTensorDict)) {
      if (const auto nested = AsTensorDict(*found); nested.ok())
        return KeyNotFound(key, *nested, skipped + 1);
    }
  }
  const std::vector<std::string> names = SharedNames(td);
  // A status travels in a header, which has room for a few KiB.
  constexpr size_t kMaxListBytes = 400;
  std::string list;
  size_t listed = 0;
  for (; listed < names.size() && list.size() < kMaxListBytes; ++listed)
    absl::StrAppend(&list, listed > 0 ? ", " : "", Quote(names[listed]));
  if (listed < names.size()) absl::StrAppend(&list, " and ", names.size() - listed, " more");
  const std::string place =
      skipped > 0 ? absl::StrCat(" under ", KeyOf(Path(key.parts()).first(skipped))) : "";
  return Error(
      Reason::kKeyNotFound, "key ", key, " not found; ",
      names.empty() ? "there are no keys" + place : absl::StrCat("the keys", place, " are ", list));
}

absl::Status RunsThroughTensor(const NestedKey& key, size_t names_left) {
  return Error(Reason::kInvalidValue, "key ", key, " runs through the tensor ",
               KeyOf(Path(key.parts()).first(key.size() - names_left)));
}

Presence PresenceOf(const TensorDict& td, Path path) {
  if (!td.members().empty()) {
    const Presence first = PresenceOf(td.members().front(), path);
    for (const TensorDict& member : td.members().subspan(1)) {
      if (PresenceOf(member, path) != first) return Presence::kSomeMembers;
    }
    return first;
  }
  const Value* value = EntriesOf(td).Find(path[0]);
  if (value == nullptr) return Presence::kNowhere;
  if (path.size() == 1) return Presence::kEverywhere;
  const auto* nested = value->get_if<TensorDict>();
  return nested != nullptr ? PresenceOf(*nested, path.subspan(1)) : Presence::kNowhere;
}

std::vector<std::string> SharedNames(const TensorDict& td) {
  std::vector<std::string> names;
  for (const auto& [name, value] : EntriesOf(FirstDense(td)).items()) {
    if (!td.is_lazy_stack() || PresenceOf(td, {&name, 1}) == Presence::kEverywhere) {
      names.push_back(name);
    }
  }
  return names;
}

bool MembersShareKeys(const TensorDict& td, bool (*counts)(Kind)) {
  for (const auto& [name, value] : EntriesOf(td).items()) {
    const auto* nested = value.get_if<TensorDict>();
    if (nested != nullptr && !MembersShareKeys(*nested, counts)) return false;
  }
  if (td.members().empty()) return true;
  // Comparing each member with its neighbour keeps the cost linear when members are stacks.
  std::vector<std::string> path;
  const TensorDict* previous = &td.members().front();
  for (const TensorDict& member : td.members()) {
    if (!MembersShareKeys(member, counts) ||
        !AllPresentIn(member, FirstDense(*previous), counts, path) ||
        !AllPresentIn(FirstDense(*previous), member, counts, path)) {
      return false;
    }
    previous = &member;
  }
  return true;
}

bool MembersAreAlike(const TensorDict& stack) {
  return Access::Read(stack).members_are_alike.Get([&] {
    return std::ranges::all_of(stack.members(), [&](const TensorDict& member) {
      return AreAlike(member, stack.members().front());
    });
  });
}

EntryInfo InfoOf(const Found& found) {
  if (found.entry != nullptr) {
    EntryInfo info{.kind = found.entry->kind(), .shape = ShapeOf(*found.entry)};
    if (IsTensor(info.kind)) {
      const at::Tensor& data = DataOf(*found.entry);
      info.dtype = data.scalar_type();
      info.device = data.device();
    }
    return info;
  }
  EntryInfo info = InfoOf(found.members.front());
  for (const Found& member : absl::MakeSpan(found.members).subspan(1)) {
    const EntryInfo other = InfoOf(member);
    MergeShape(info.shape, other.shape);
    info.dtype = PromoteIfPossible(info.dtype, other.dtype);
  }
  info.shape = Inserted(std::move(info.shape), found.stack->stack_dim(), std::ssize(found.members));
  if (IsNonTensor(info.kind)) info.kind = Kind::kNonTensorStack;
  if (IsTensorDict(info.kind)) info.kind = Kind::kLazyStack;
  return info;
}

absl::StatusOr<TensorDict> AsTensorDict(const Found& found) {
  if (found.entry != nullptr) return AsTensorDict(*found.entry);
  std::vector<TensorDict> members;
  members.reserve(found.members.size());
  for (const Found& member : found.members) {
    TD_ASSIGN_OR_RETURN(members.emplace_back(), AsTensorDict(member));
    if (members.back().batch_dims() != members.front().batch_dims()) {
      return Error(Reason::kIncompatible, "the members' tensordicts differ in batch rank");
    }
  }
  return Restack(*found.stack, std::move(members), found.stack->stack_dim());
}

}  // namespace tdserve
