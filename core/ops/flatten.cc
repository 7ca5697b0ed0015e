#include "core/ops/flatten.h"

#include <algorithm>

#include <absl/container/flat_hash_set.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "core/base/text.h"
#include "core/model/rows.h"
#include "core/model/stacking.h"

namespace tdserve {
namespace {

using Names = std::vector<std::string>;

Names SplitName(const std::string& name, std::string_view separator) {
  if (separator.empty()) return {name};
  return absl::StrSplit(name, absl::ByString(separator));
}

absl::Status CheckMembersShareTensors(const TensorDict& td) {
  if (MembersShareKeys(td, IsTensor)) return absl::OkStatus();
  return Error(Reason::kIncompatible,
               "cannot flatten or unflatten a lazy stack whose members hold different keys");
}

// `order` lists the names to move first, which keeps the members of a stack in one order.
absl::StatusOr<TensorDict> Unflattened(const TensorDict& td, std::string_view separator,
                                       const Names& order) {
  if (td.is_lazy_stack()) {
    return MapMembers(td,
                      [&](const TensorDict& one) { return Unflattened(one, separator, order); });
  }
  if (separator.empty() && !EntriesOf(td).empty()) {
    return Error(Reason::kInvalidValue, "the separator is empty");
  }
  TensorDict source = td;
  source.Unlock();
  const EntryMap& entries = EntriesOf(source);
  const auto stays = [&](const auto& item) { return !absl::StrContains(item.name, separator); };
  if (std::ranges::all_of(entries.items(), stays)) return source;
  TensorDict result = EmptyLike(source);
  for (const auto& item : entries.items()) {
    if (stays(item)) Access::Write(result).entries.Put(item.name, item.value);
  }
  const auto move = [&](const std::string& name, const Value& value) -> absl::Status {
    if (!absl::StrContains(name, separator)) return absl::OkStatus();
    const Names path = SplitName(name, separator);
    const absl::Status status =
        PresenceOf(result, path) == Presence::kNowhere
            ? SetEntry(result, path, value)
            : Error(Reason::kKeyConflict, "it would overwrite ", KeyOf(path));
    return status.ok() ? status : WithContext(status, absl::StrCat("unflattening ", Quote(name)));
  };
  absl::flat_hash_set<std::string_view> moved;
  for (const std::string& name : order) {
    const Value* value = entries.Find(name);
    if (value != nullptr && moved.insert(name).second) TD_RETURN_IF_ERROR(move(name, *value));
  }
  for (const auto& [name, value] : entries.items()) {
    if (!moved.contains(name)) TD_RETURN_IF_ERROR(move(name, value));
  }
  return result;
}

// With `top_first`, the top-level leaves come before all others.
std::vector<NestedKey> LeafKeys(const TensorDict& td, bool top_first) {
  std::vector<NestedKey> keys =
      td.Keys({.include_nested = true, .leaves_only = true, .is_leaf = IsLeafNonTensor}).List();
  if (top_first)
    std::ranges::stable_partition(keys, [](const auto& key) { return key.size() == 1; });
  return keys;
}

// The first nested lazy stack that cannot become dense entries without loss, or null.
const TensorDict* FindRaggedStack(const TensorDict& td) {
  for (const auto& [name, value] : EntriesOf(td).items()) {
    const auto* nested = value.get_if<TensorDict>();
    if (nested == nullptr) continue;
    if (const TensorDict* inner = FindRaggedStack(*nested)) return inner;
    if (!nested->is_lazy_stack()) continue;
    if (!MembersShareKeys(*nested)) return nested;
    for (const EntryInfo& entry : nested->Describe()) {
      const std::optional<Found> found = Find(*nested, entry.key.parts());
      if (!found || !CanStack(*found)) return nested;
    }
  }
  return nullptr;
}

// The dense `td` as a lazy stack along the dimension of `nested`.
absl::StatusOr<TensorDict> StackLike(const TensorDict& td, const TensorDict& nested) {
  const int64_t dim = nested.stack_dim();
  if (dim >= td.batch_dims()) {
    return Error(Reason::kIncompatible, "cannot flatten a ragged lazy stack along dimension ", dim,
                 " into a tensordict of batch size ", FormatShape(td.batch_size()));
  }
  std::vector<TensorDict> members;
  for (int64_t i = 0; i < td.batch_size()[dim]; ++i) {
    TD_ASSIGN_OR_RETURN(const Value member, SelectAlong(td, dim, i));
    members.push_back(member.get<TensorDict>());
  }
  return Restack(nested, std::move(members), dim);
}

absl::StatusOr<TensorDict> Flattened(const TensorDict& td, std::string_view separator,
                                     bool top_first) {
  if (td.is_lazy_stack()) {
    return MapMembers(
        td, [&](const TensorDict& member) { return Flattened(member, separator, top_first); });
  }
  if (const TensorDict* ragged = FindRaggedStack(td)) {
    TD_ASSIGN_OR_RETURN(const TensorDict stack, StackLike(td, *ragged));
    return Flattened(stack, separator, top_first);
  }
  TensorDict result = EmptyLike(td);
  for (const NestedKey& key : LeafKeys(td, top_first)) {
    const std::string name = key.Join(separator);
    if (EntriesOf(result).Find(name) != nullptr) {
      return Error(Reason::kKeyConflict, "flattening ", key, " would overwrite ", Quote(name));
    }
    TD_ASSIGN_OR_RETURN(Value value, td.Get(key));
    TD_RETURN_IF_ERROR(SetEntry(result, {&name, 1}, std::move(value)));
  }
  return result;
}

absl::StatusOr<TensorDict> FlattenRoot(const TensorDict& td, std::string_view separator,
                                       bool top_first) {
  TD_RETURN_IF_ERROR(CheckMembersShareTensors(td));
  return Flattened(td, separator, top_first);
}

// Moves the entry at `from` in `edited` to `to` in `result`, or deletes `to` if there is none.
absl::Status MoveBack(TensorDict& edited, Path from, TensorDict& result, Path to) {
  const std::optional<Found> found = Find(edited, from);
  if (!found) {
    EraseEntry(result, to);
    return absl::OkStatus();
  }
  TD_ASSIGN_OR_RETURN(Value value, Materialize(*found));
  EraseEntry(edited, from);
  return WithContext(SetEntry(result, to, std::move(value)), KeyOf(to).ToString());
}

// Adds the entries of `added`, which lies at `path`, without overwriting a leaf of `result`.
absl::Status AddNew(TensorDict& result, const TensorDict& added, Names path = {}) {
  for (const auto& [name, value] : EntriesOf(added).items()) {
    path.push_back(name);
    const absl::StatusOr<TensorDict> nested = result.At(KeyOf(path));
    if (nested.ok() && value.kind() == Kind::kTensorDict) {
      TD_RETURN_IF_ERROR(AddNew(result, value.get<TensorDict>(), path));
    } else if (nested.ok() ? LeafKeys(*nested, false).empty()
                           : PresenceOf(result, path) == Presence::kNowhere) {
      TD_RETURN_IF_ERROR(result.Set(KeyOf(path), value));
    } else {
      return Error(Reason::kKeyConflict, "writing back would overwrite ", KeyOf(path));
    }
    path.pop_back();
  }
  return absl::OkStatus();
}

// Whether `flat` is what stacking the members' entries gave. Writing that back would give them all
// the promoted dtype.
bool IsUnchangedStack(const TensorDict& source, const NestedKey& key, const Value* flat) {
  const std::optional<Found> found = Find(source, key.parts());
  if (flat == nullptr || flat->kind() != Kind::kTensor || !found || found->entry != nullptr)
    return false;
  const absl::StatusOr<at::Tensor> stacked = source.GetTensor(key);
  const auto& tensor = flat->get<at::Tensor>();
  return stacked.ok() && stacked->options().type_equal(tensor.options()) &&
         AsBits(*stacked).equal(AsBits(tensor));
}

bool IsEmptyAt(const TensorDict& td, Path path) {
  const std::optional<Found> found = Find(td, path);
  return found && found->entry != nullptr && found->entry->kind() == Kind::kTensorDict &&
         EntriesOf(found->entry->get<TensorDict>()).empty();
}

// Whether unflattening `source` moves one of its tensordicts to `path`, rather than making one.
bool CameFrom(const TensorDict& source, Path path, std::string_view separator) {
  for (size_t joined = 1; joined <= path.size(); ++joined) {
    Names key = {absl::StrJoin(path.first(joined), separator)};
    const Path rest = path.subspan(joined);
    key.insert(key.end(), rest.begin(), rest.end());
    if (PresenceOf(source, key) != Presence::kNowhere) return true;
  }
  return false;
}

template <typename WriteBack>
absl::StatusOr<TensorDict> WriteBackMembers(const TensorDict& source, const TensorDict& edited,
                                            std::string_view separator, WriteBack write_back) {
  if (source.is_lazy_stack() != edited.is_lazy_stack() ||
      source.members().size() != edited.members().size()) {
    return Error(Reason::kIncompatible,
                 "cannot write back: the edited tensordict is not stacked as its source is");
  }
  const TensorDict* next = edited.members().data();
  return MapMembers(
      source, [&](const TensorDict& member) { return write_back(member, *next++, separator); });
}

template <typename WriteBack>
absl::Status EditAndWriteBack(TensorDict& source, absl::StatusOr<TensorDict> form,
                              const TensorDict::Editor& edit, std::string_view separator,
                              WriteBack write_back) {
  TD_RETURN_IF_ERROR(form.status());
  const TensorDict before = source;
  TensorDict edited = *form;
  TD_RETURN_IF_ERROR(edit(edited));
  if (Access::Identical(edited, *form)) return absl::OkStatus();
  TD_RETURN_IF_ERROR(CheckUnlocked(source));
  if (!Access::Identical(source, before)) {
    return Error(Reason::kVersionConflict, "the tensordict changed while it was being edited");
  }
  TD_ASSIGN_OR_RETURN(source, write_back(source, edited, separator));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorDict> WriteBackUnflattened(const TensorDict& source, const TensorDict& edited,
                                                std::string_view separator) {
  if (source.is_lazy_stack() || edited.is_lazy_stack()) {
    return WriteBackMembers(source, edited, separator, WriteBackUnflattened);
  }
  // Undo the moves, last first: an entry may have been moved into an earlier or an unsplit one.
  Names names = SharedNames(source);
  std::ranges::stable_partition(
      names, [&](const std::string& name) { return !absl::StrContains(name, separator); });
  TensorDict result = source;
  TensorDict left = edited;
  for (const std::string& name : std::views::reverse(names)) {
    const Names path = SplitName(name, separator);
    TD_RETURN_IF_ERROR(MoveBack(left, path, result, {&name, 1}));
    for (size_t depth = path.size() - 1; depth > 0; --depth) {
      const Path parent = Path(path).first(depth);
      if (!IsEmptyAt(left, parent) || CameFrom(source, parent, separator)) break;
      EraseEntry(left, parent);
    }
  }
  TD_ASSIGN_OR_RETURN(const TensorDict added, left.FlattenKeys(separator));
  result.Unlock();
  TD_RETURN_IF_ERROR(AddNew(result, added));
  return result;
}

absl::StatusOr<TensorDict> WriteBackFlattened(const TensorDict& source, const TensorDict& edited,
                                              std::string_view separator) {
  if (source.is_lazy_stack() || edited.is_lazy_stack()) {
    return WriteBackMembers(source, edited, separator, WriteBackFlattened);
  }
  TensorDict result = source;
  TensorDict left = edited;
  for (const NestedKey& key : LeafKeys(source, /*top_first=*/false)) {
    const std::string name = key.Join(separator);
    if (IsUnchangedStack(source, key, EntriesOf(left).Find(name))) {
      EraseEntry(left, {&name, 1});
    } else {
      TD_RETURN_IF_ERROR(MoveBack(left, {&name, 1}, result, key.parts()));
    }
  }
  TD_ASSIGN_OR_RETURN(const TensorDict added, left.UnflattenKeys(separator));
  result.Unlock();
  TD_RETURN_IF_ERROR(AddNew(result, added));
  return result;
}

absl::StatusOr<TensorDict> TensorDict::UnflattenKeys(std::string_view separator) const {
  if (!is_lazy_stack()) return Unflattened(*this, separator, {});
  TD_RETURN_IF_ERROR(CheckMembersShareTensors(*this));
  return Unflattened(*this, separator, SharedNames(*this));
}

absl::Status TensorDict::UnflattenKeysInPlace(std::string_view separator) {
  TD_RETURN_IF_ERROR(CheckUnlocked(*this));
  TD_ASSIGN_OR_RETURN(*this, UnflattenKeys(separator));
  return absl::OkStatus();
}

absl::StatusOr<TensorDict> TensorDict::FlattenKeys(std::string_view separator) const {
  return FlattenRoot(*this, separator, /*top_first=*/false);
}

absl::Status TensorDict::FlattenKeysInPlace(std::string_view separator) {
  TD_RETURN_IF_ERROR(CheckUnlocked(*this));
  TD_ASSIGN_OR_RETURN(*this, FlattenRoot(*this, separator, /*top_first=*/true));
  return absl::OkStatus();
}

absl::Status TensorDict::WithUnflattenedKeys(const Editor& edit, std::string_view separator) {
  return EditAndWriteBack(*this, UnflattenKeys(separator), edit, separator, WriteBackUnflattened);
}

absl::Status TensorDict::WithFlattenedKeys(const Editor& edit, std::string_view separator) {
  return EditAndWriteBack(*this, FlattenKeys(separator), edit, separator, WriteBackFlattened);
}

}  // namespace tdserve
