#include "core/model/stacking.h"

namespace tdserve {
namespace {

// The entry exists. It moves within the innermost tensordict that holds both keys, and within each
// member of a lazy stack, so that it need not be stacked.
absl::StatusOr<TensorDict> Renamed(TensorDict td, Path from, Path to) {
  if (td.is_lazy_stack())
    return MapMembers(td, [&](const TensorDict& member) { return Renamed(member, from, to); });
  if (from.size() > 1 && to.size() > 1 && from[0] == to[0]) {
    Value& parent = *Access::Write(td).entries.Find(from[0]);
    TD_ASSIGN_OR_RETURN(parent, Renamed(parent.get<TensorDict>(), from.subspan(1), to.subspan(1)));
    return td;
  }
  TD_ASSIGN_OR_RETURN(Value value, td.Get(KeyOf(from)));
  EraseEntry(td, from);
  TD_RETURN_IF_ERROR(SetEntry(td, to, std::move(value)));
  return td;
}

}  // namespace

absl::Status TensorDict::RenameKey(const NestedKey& old_key, const NestedKey& new_key,
                                   RenameOptions options) {
  TD_RETURN_IF_ERROR(CheckUnlocked(*this));
  TD_RETURN_IF_ERROR(CheckKey(old_key));
  TD_RETURN_IF_ERROR(CheckKey(new_key));
  if (!Find(*this, old_key.parts())) return KeyNotFound(old_key, *this);
  if (old_key == new_key) return absl::OkStatus();
  if (options.safe && PresenceOf(*this, new_key.parts()) != Presence::kNowhere)
    return Error(Reason::kKeyConflict, "key ", new_key, " exists already");
  TD_ASSIGN_OR_RETURN(
      TensorDict renamed,
      WithContext(Renamed(*this, old_key.parts(), new_key.parts()), absl::StrCat("key ", new_key)));
  TD_RETURN_IF_ERROR(CheckDepth(DepthOf(renamed)));
  *this = std::move(renamed);
  return absl::OkStatus();
}

}  // namespace tdserve
