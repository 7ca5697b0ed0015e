// Making a TensorDict, and changing its entries.

#include "tdserve/tensor_dict.h"

#include <algorithm>

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_join.h>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/lookup.h"
#include "core/model/node.h"
#include "core/model/rows.h"
#include "core/model/stacking.h"

namespace tdserve {
namespace {

bool AnyNamed(const DimNames& names) {
  return std::ranges::any_of(names, [](const auto& name) { return name.has_value(); });
}

std::string FormatNames(const DimNames& names) {
  const auto append = [](std::string* out, const auto& name) {
    *out += name ? Quote(*name) : "None";
  };
  return absl::StrCat("[", absl::StrJoin(names, ", ", append), "]");
}

absl::Status CheckDimNames(const DimNames& names) {
  absl::flat_hash_set<std::string_view> seen;
  for (const auto& name : names) {
    if (!name) continue;
    TD_RETURN_IF_ERROR(CheckName(*name));
    if (!seen.insert(*name).second) {
      return Error(Reason::kInvalidValue, "dimension names ", FormatNames(names), " repeat");
    }
  }
  return absl::OkStatus();
}

// Gives the leading dimensions of `td`, and of all it holds, those of `leading` that are set.
absl::StatusOr<TensorDict> WithNames(TensorDict td, const DimNames& leading) {
  const DimNames before = td.names();
  DimNames after = before;
  for (size_t dim = 0; dim < leading.size(); ++dim) {
    if (before[dim] && leading[dim] && before[dim] != leading[dim]) {
      return Error(Reason::kIncompatible, "dimension names ", FormatNames(before),
                   " conflict with ", FormatNames(leading));
    }
    if (leading[dim]) after[dim] = leading[dim];
  }
  if (after == before) return td;
  TD_RETURN_IF_ERROR(CheckDimNames(after));
  Node& node = Access::Write(td);
  if (node.lazy) {
    node.stack_dim_name = after[node.stack_dim];
    const DimNames member_names = Erased(after, node.stack_dim);
    for (TensorDict& member : node.members) {
      TD_ASSIGN_OR_RETURN(member, WithNames(member, member_names));
    }
    return td;
  }
  node.names = after;
  for (auto& [name, value] : node.entries.items()) {
    if (auto* nested = value.get_if<TensorDict>()) {
      TD_ASSIGN_OR_RETURN(*nested, WithNames(*nested, after));
    }
  }
  return td;
}

// Checks that `value` can lie in a tensordict of `batch_size`. Dense tensordicts and shared
// non-tensor values take that batch size if their own does not start with it.
absl::StatusOr<Value> FitShape(Value value, const Shape& batch_size) {
  const auto* tensor = value.get_if<at::Tensor>();
  if (tensor != nullptr && StartsWith(tensor->sizes(), batch_size)) return value;
  const Shape shape = ShapeOf(value);
  if (value.kind() == Kind::kNonTensorData) {
    if (!CountElements(shape).ok() || !StartsWith(shape, batch_size)) {
      return NonTensorAccess::Part(value.get<NonTensor>(), 0, batch_size, /*is_stack=*/false);
    }
  }
  if (StartsWith(shape, batch_size)) return value;
  if (value.kind() != Kind::kTensorDict) {
    return Error(Reason::kIncompatible, "expected a shape that starts with the batch size ",
                 FormatShape(batch_size), ", got a ", KindName(value.kind()), " of shape ",
                 FormatShape(shape));
  }
  Node& node = Access::Write(*value.get_if<TensorDict>());
  node.batch_size = batch_size;
  if (!node.names.empty()) node.names.resize(batch_size.size());
  for (auto& item : node.entries.items()) {
    TD_ASSIGN_OR_RETURN(item.value,
                        WithContext(FitShape(item.value, batch_size), Quote(item.name)));
  }
  return value;
}

absl::StatusOr<Value> MoveTo(Value value, c10::Device device) {
  // A device without an index stands for any of its type.
  const auto is_there = [&](const at::Tensor& tensor) {
    return device.has_index() ? tensor.device() == device : tensor.device().type() == device.type();
  };
  if (const auto* tensor = value.get_if<at::Tensor>(); tensor != nullptr && !is_there(*tensor)) {
    return CopyTo(*tensor, device);
  }
  if (const auto* jagged = value.get_if<JaggedTensor>();
      jagged != nullptr && !is_there(JaggedAccess::Packed(*jagged))) {
    TD_ASSIGN_OR_RETURN(at::Tensor packed, CopyTo(JaggedAccess::Packed(*jagged), device));
    return JaggedAccess::Make(std::move(packed), jagged->offsets(), jagged->ragged_dim());
  }
  if (const auto* td = value.get_if<TensorDict>()) return td->To(device);
  return value;
}

// Puts `value` in the dense tensordict `holder`.
absl::Status PutFitted(TensorDict& holder, const std::string& name, Value value) {
  TD_ASSIGN_OR_RETURN(value, FitShape(std::move(value), holder.batch_size()));
  if (const auto device = holder.device()) {
    TD_ASSIGN_OR_RETURN(value, MoveTo(std::move(value), *device));
  }
  if (auto* nested = value.get_if<TensorDict>()) {
    nested->Unlock();
    if (const DimNames& names = Access::Read(holder).names; AnyNamed(names)) {
      TD_ASSIGN_OR_RETURN(*nested, WithNames(*nested, names));
    } else if (DimNames inherited = nested->names(); AnyNamed(inherited)) {
      inherited.resize(holder.batch_dims());
      TD_ASSIGN_OR_RETURN(holder, WithNames(holder, inherited));
    }
  }
  Access::Write(holder).entries.Put(name, std::move(value));
  return absl::OkStatus();
}

// Calls `write(member, its part of value)` on a copy of each member, and keeps the copies if all
// calls succeed.
template <typename Write>
absl::Status WriteMembers(TensorDict& stack, Value value, const Write& write) {
  if (stack.members().empty()) {
    return Error(Reason::kIncompatible, "a lazy stack without members cannot hold entries");
  }
  // Sizes in which the members differ are checked by each member.
  Shape common = stack.batch_size();
  if (const Shape shape = ShapeOf(value); shape.size() >= common.size()) {
    for (size_t dim = 0; dim < common.size(); ++dim) {
      if (common[dim] == kRagged) common[dim] = shape[dim];
    }
  }
  const bool shared = value.kind() == Kind::kNonTensorData;
  if (!shared) {
    if (value.kind() == Kind::kTensorDict && std::ranges::count(common, kRagged) > 0) {
      common.resize(stack.stack_dim() + 1);
    }
    TD_ASSIGN_OR_RETURN(value, FitShape(std::move(value), common));
    if (const auto device = stack.device()) {
      TD_ASSIGN_OR_RETURN(value, MoveTo(std::move(value), *device));
    }
  }
  std::vector<TensorDict> members(stack.members().begin(), stack.members().end());
  for (int64_t i = 0; i < std::ssize(members); ++i) {
    TD_ASSIGN_OR_RETURN(Value part,
                        shared ? Value(NonTensorAccess::Part(value.get<NonTensor>(), 0, {}, false))
                               : SelectAlong(value, stack.stack_dim(), i));
    TD_RETURN_IF_ERROR(write(members[i], std::move(part)));
  }
  Access::Write(stack).members = std::move(members);
  return absl::OkStatus();
}

// `depth` counts the levels above `td`.
absl::Status SetAt(TensorDict& td, Path path, Value value, size_t depth) {
  if (td.is_lazy_stack()) {
    return WriteMembers(td, std::move(value), [&](TensorDict& member, Value part) {
      return SetAt(member, path, std::move(part), depth + 1);
    });
  }
  if (path.size() == 1) {
    const auto* nested = value.get_if<TensorDict>();
    TD_RETURN_IF_ERROR(CheckDepth(depth + 1 + (nested != nullptr ? DepthOf(*nested) : 0)));
    return PutFitted(td, path[0], std::move(value));
  }
  const Value* existing = EntriesOf(td).Find(path[0]);
  if (existing == nullptr) {
    TensorDict parent = EmptyLike(td);
    TD_RETURN_IF_ERROR(SetAt(parent, path.subspan(1), std::move(value), depth + 1));
    return PutFitted(td, path[0], std::move(parent));
  }
  if (!IsTensorDict(existing->kind())) {
    return Error(Reason::kKeyConflict, Quote(path[0]), " is a ", KindName(existing->kind()),
                 ", so nothing can lie under it");
  }
  return SetAt(*Access::Write(td).entries.Find(path[0])->get_if<TensorDict>(), path.subspan(1),
               std::move(value), depth + 1);
}

// May fail half way. `depth` counts the levels above `td`.
absl::Status Merge(TensorDict& td, const TensorDict& other, size_t depth) {
  if (td.is_lazy_stack()) {
    return WriteMembers(td, other, [&](TensorDict& member, const Value& part) {
      return Merge(member, part.get<TensorDict>(), depth + 1);
    });
  }
  if (other.is_lazy_stack() && !MembersShareKeys(other)) {
    return Error(Reason::kIncompatible,
                 "cannot update a dense tensordict from a lazy stack whose members' keys differ");
  }
  for (const std::string& name : SharedNames(other)) {
    const std::optional<Found> found = Find(other, {&name, 1});
    if (!found) continue;
    TD_ASSIGN_OR_RETURN(Value value,
                        WithContext(Materialize(*found), absl::StrCat("key ", NestedKey(name))));
    const Value* existing = EntriesOf(td).Find(name);
    const bool both_nested =
        existing != nullptr && IsTensorDict(existing->kind()) && IsTensorDict(value.kind());
    const absl::Status status =
        both_nested ? Merge(*Access::Write(td).entries.Find(name)->get_if<TensorDict>(),
                            value.get<TensorDict>(), depth + 1)
                    : SetAt(td, {&name, 1}, std::move(value), depth);
    if (!status.ok()) return WithContext(status, Quote(name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SetEntry(TensorDict& td, Path path, Value value) {
  for (const std::string& name : path) TD_RETURN_IF_ERROR(CheckName(name));
  TD_RETURN_IF_ERROR(CheckDepth(path.size()));
  const Kind kind = value.kind();
  if (!IsLeafNonTensor(kind) && !IsTensorDict(kind)) {
    return Error(Reason::kWrongType, "a ", KindName(kind), " cannot be an entry");
  }
  if (const auto* tensor = value.get_if<at::Tensor>()) TD_RETURN_IF_ERROR(CheckTensor(*tensor));
  return SetAt(td, path, std::move(value), 0);
}

void EraseEntry(TensorDict& td, Path path) {
  Node& node = Access::Write(td);
  for (TensorDict& member : node.members) EraseEntry(member, path);
  if (path.size() == 1) {
    node.entries.Take(path[0]);
  } else if (Value* value = node.entries.Find(path[0])) {
    if (auto* nested = value->get_if<TensorDict>()) EraseEntry(*nested, path.subspan(1));
  }
}

absl::StatusOr<TensorDict> TensorDict::Create(Shape batch_size, TensorDictOptions options) {
  TD_RETURN_IF_ERROR(CountElements(batch_size).status());
  if (!options.names.empty() && options.names.size() != batch_size.size()) {
    return Error(Reason::kInvalidValue, "batch size ", FormatShape(batch_size), " needs ",
                 batch_size.size(), " dimension names, got ", options.names.size());
  }
  TD_RETURN_IF_ERROR(CheckDimNames(options.names));
  if (!AnyNamed(options.names)) options.names.clear();
  return Access::Make({.batch_size = std::move(batch_size),
                       .device = options.device,
                       .names = std::move(options.names)});
}

absl::StatusOr<TensorDict> TensorDict::FromEntries(
    const std::vector<std::pair<NestedKey, Value>>& entries, Shape batch_size,
    TensorDictOptions options) {
  TD_ASSIGN_OR_RETURN(TensorDict td, Create(std::move(batch_size), std::move(options)));
  for (const auto& [key, value] : entries) TD_RETURN_IF_ERROR(td.Set(key, value));
  return td;
}

absl::StatusOr<TensorDict> TensorDict::LazyStack(std::vector<TensorDict> members,
                                                 int64_t stack_dim) {
  if (members.empty()) return Error(Reason::kIncompatible, "a lazy stack needs a member");
  const int64_t rank = members.front().batch_dims();
  for (const TensorDict& member : members) {
    if (member.batch_dims() != rank) {
      return Error(Reason::kIncompatible, "cannot stack batch sizes ",
                   FormatShape(members.front().batch_size()), " and ",
                   FormatShape(member.batch_size()));
    }
  }
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_rank, rank + 1, "dimensions"));
  if (stack_dim < -rank - 1 || stack_dim > rank) {
    return Error(Reason::kIncompatible, "cannot stack members with ", rank,
                 " batch dimensions along dimension ", stack_dim);
  }
  TensorDict stack =
      Restack({}, std::move(members), stack_dim < 0 ? stack_dim + rank + 1 : stack_dim);
  TD_RETURN_IF_ERROR(CheckDepth(DepthOf(stack)));
  return stack;
}

absl::Status TensorDict::Set(const NestedKey& key, Value value) {
  TD_RETURN_IF_ERROR(CheckUnlocked(*this));
  TD_RETURN_IF_ERROR(CheckKey(key));
  const absl::Status status = SetEntry(*this, key.parts(), std::move(value));
  return status.ok() ? status : WithContext(status, absl::StrCat("key ", key));
}

absl::Status TensorDict::Update(const TensorDict& other) {
  TD_RETURN_IF_ERROR(CheckUnlocked(*this));
  TensorDict updated = *this;
  TD_RETURN_IF_ERROR(Merge(updated, other, 0));
  *this = std::move(updated);
  return absl::OkStatus();
}

absl::Status TensorDict::Delete(const NestedKey& key) {
  TD_RETURN_IF_ERROR(CheckUnlocked(*this));
  TD_RETURN_IF_ERROR(CheckKey(key));
  if (PresenceOf(*this, key.parts()) == Presence::kNowhere) {
    size_t names_left = 0;
    Find(*this, key.parts(), &names_left);
    return names_left > 0 ? RunsThroughTensor(key, names_left) : KeyNotFound(key, *this);
  }
  EraseEntry(*this, key.parts());
  return absl::OkStatus();
}

absl::StatusOr<TensorDict> TensorDict::To(c10::Device device) const {
  if (device.is_cpu()) device = c10::kCPU;  // "cpu:0" is no tensor's device.
  TensorDict moved(node_);
  if (node_->device == device) return moved;
  Node& node = Access::Write(moved);
  node.device = device;
  for (TensorDict& member : node.members) {
    TD_ASSIGN_OR_RETURN(member, member.To(device));
  }
  for (auto& [name, value] : node.entries.items()) {
    TD_ASSIGN_OR_RETURN(value, MoveTo(value, device));
  }
  return moved;
}

}  // namespace tdserve
