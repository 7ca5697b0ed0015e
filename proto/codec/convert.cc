#include "proto/codec/convert.h"

#include <algorithm>
#include <array>
#include <bitset>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include "core/base/errors.h"
#include "core/base/shape.h"

namespace tdserve {
namespace {

// Core's Kind, GetAs and Tag list their values in the wire's order; Kind has no "unspecified".
static_assert(static_cast<int>(Kind::kStridedNestedTensor) + 1 == v1::Kind_MAX);
static_assert(static_cast<int>(GetAs::kStridedNestedTensor) == v1::Form_MAX);
static_assert(static_cast<int>(NonTensorValue::Tag::kArray) == v1::NonTensorValue::Tag_MAX);

// Indexed by the wire's number. Its names are torch's.
const std::array<c10::ScalarType, v1::Dtype_ARRAYSIZE>& Dtypes() {
  static const auto dtypes = [] {
    std::array<c10::ScalarType, v1::Dtype_ARRAYSIZE> table{};
    for (size_t number = 0; number < table.size(); ++number) {
      const std::string name =
          absl::AsciiStrToLower(v1::Dtype_Name(static_cast<v1::Dtype>(number)));
      table.at(number) =
          ParseDtype(absl::StripPrefix(name, "dtype_")).value_or(c10::ScalarType::Undefined);
    }
    return table;
  }();
  return dtypes;
}

}  // namespace

void ToProto(const NestedKey& key, v1::Key& message) {
  message.mutable_parts()->Assign(key.parts().begin(), key.parts().end());
}

v1::Key ToProto(const NestedKey& key) {
  v1::Key message;
  ToProto(key, message);
  return message;
}

NestedKey FromProto(const v1::Key& key) {
  return NestedKey(std::vector<std::string>(key.parts().begin(), key.parts().end()));
}

Repeated<v1::Key> ToProto(const std::vector<NestedKey>& keys) {
  Repeated<v1::Key> messages;
  for (const NestedKey& key : keys) messages.Add(ToProto(key));
  return messages;
}

std::vector<NestedKey> FromProto(const Repeated<v1::Key>& keys) {
  std::vector<NestedKey> converted;
  converted.reserve(keys.size());
  for (const v1::Key& key : keys) converted.push_back(FromProto(key));
  return converted;
}

Repeated<v1::DimName> ToProto(const DimNames& names) {
  Repeated<v1::DimName> messages;
  for (const auto& name : names) {
    v1::DimName* message = messages.Add();
    if (name) message->set_name(*name);
  }
  return messages;
}

DimNames FromProto(const Repeated<v1::DimName>& names) {
  DimNames converted;
  for (const v1::DimName& name : names) {
    converted.push_back(name.has_name() ? std::optional(name.name()) : std::nullopt);
  }
  return converted;
}

v1::Kind ToProto(Kind kind) { return static_cast<v1::Kind>(static_cast<int>(kind) + 1); }

absl::StatusOr<Kind> FromProto(v1::Kind kind) {
  if (kind != v1::KIND_UNSPECIFIED && v1::Kind_IsValid(kind)) return static_cast<Kind>(kind - 1);
  return Malformed("unknown kind of entry ", static_cast<int>(kind));
}

v1::Dtype ToProto(c10::ScalarType dtype) {
  return static_cast<v1::Dtype>(std::ranges::find(Dtypes(), dtype) - Dtypes().begin());
}

absl::StatusOr<c10::ScalarType> FromProto(v1::Dtype dtype) {
  if (dtype != v1::DTYPE_UNSPECIFIED && v1::Dtype_IsValid(dtype)) return Dtypes().at(dtype);
  return Malformed("unknown dtype ", static_cast<int>(dtype));
}

v1::Form ToProto(GetAs as) { return static_cast<v1::Form>(as); }

absl::StatusOr<GetAs> FromProto(v1::Form form) {
  if (v1::Form_IsValid(form)) return static_cast<GetAs>(form);
  return Malformed("unknown form ", static_cast<int>(form));
}

NonTensorValue::Tag FromProto(v1::NonTensorValue::Tag tag) {
  return v1::NonTensorValue::Tag_IsValid(tag) ? static_cast<NonTensorValue::Tag>(tag)
                                              : NonTensorValue::Tag::kNone;
}

v1::Padding ToProto(const PadOptions& padding) {
  v1::Padding message;
  message.set_left(padding.side == PaddingSide::kLeft);
  message.set_value(padding.value);
  for (const auto& [key, value] : padding.by_key) {
    v1::Padding::ForKey& item = *message.add_by_key();
    *item.mutable_key() = ToProto(key);
    item.set_value(value);
  }
  return message;
}

PadOptions FromProto(const v1::Padding& padding) {
  PadOptions options{.side = padding.left() ? PaddingSide::kLeft : PaddingSide::kRight,
                     .value = padding.value()};
  for (const v1::Padding::ForKey& item : padding.by_key())
    options.by_key.emplace_back(FromProto(item.key()), item.value());
  return options;
}

v1::KeyFilter ToProto(const KeysOptions& options) {
  v1::KeyFilter filter;
  filter.set_include_nested(options.include_nested);
  filter.set_leaves_only(options.leaves_only);
  if (!options.leaves_only || !options.is_leaf) return filter;
  v1::KeyFilter::Kinds& leaves = *filter.mutable_leaf_kinds();
  for (const Kind kind : {Kind::kTensor, Kind::kJaggedTensor, Kind::kNonTensorData,
                          Kind::kNonTensorStack, Kind::kTensorDict, Kind::kLazyStack}) {
    if (options.is_leaf(kind)) leaves.add_kinds(ToProto(kind));
  }
  return filter;
}

absl::StatusOr<KeysOptions> FromProto(const v1::KeyFilter& filter) {
  KeysOptions options{.include_nested = filter.include_nested(),
                      .leaves_only = filter.leaves_only()};
  if (!filter.has_leaf_kinds()) return options;
  std::bitset<v1::Kind_ARRAYSIZE> leaves;
  for (int i = 0; i < filter.leaf_kinds().kinds_size(); ++i) {
    TD_ASSIGN_OR_RETURN(const Kind kind, FromProto(filter.leaf_kinds().kinds(i)));
    leaves.set(static_cast<size_t>(kind));
  }
  options.is_leaf = [leaves](Kind kind) { return leaves.test(static_cast<size_t>(kind)); };
  return options;
}

void ToProto(const KeySet& set, v1::KeySet& message) {
  for (const auto& [from, to] : set.moves()) {
    ToProto(from, *message.add_keys());
    if (set.renames()) ToProto(to, *message.add_renamed_to());
  }
}

absl::StatusOr<KeySet> FromProto(const v1::KeySet& set) {
  if (set.renamed_to().empty()) return KeySet::Keys(FromProto(set.keys()));
  if (set.renamed_to_size() != set.keys_size()) {
    return Malformed("a key set has ", set.keys_size(), " keys but ", set.renamed_to_size(),
                     " new keys");
  }
  std::vector<KeySet::Move> moves;
  moves.reserve(set.keys_size());
  for (int i = 0; i < set.keys_size(); ++i) {
    moves.push_back({FromProto(set.keys(i)), FromProto(set.renamed_to(i))});
  }
  return KeySet::Rename(std::move(moves));
}

v1::EntryInfo ToProto(const EntryInfo& info) {
  v1::EntryInfo message;
  *message.mutable_key() = ToProto(info.key);
  message.set_kind(ToProto(info.kind));
  message.mutable_shape()->Assign(info.shape.begin(), info.shape.end());
  message.set_dtype(ToProto(info.dtype));
  return message;
}

absl::StatusOr<EntryInfo> FromProto(const v1::EntryInfo& info, c10::Device device) {
  EntryInfo converted{.key = FromProto(info.key()),
                      .shape = {info.shape().begin(), info.shape().end()}};
  TD_ASSIGN_OR_RETURN(converted.kind, FromProto(info.kind()));
  if (IsTensor(converted.kind)) {
    TD_ASSIGN_OR_RETURN(converted.dtype, FromProto(info.dtype()));
    converted.device = device;
  }
  return converted;
}

}  // namespace tdserve
