#pragma once

#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "core/ops/view.h"
#include "tdserve/tensor_dict.h"
#include "tdserve/v1/service.pb.h"

// Conversions between core's small types and their messages. Those from a message return kMalformed
// for what the protocol does not define.

namespace tdserve {

template <typename Message>
using Repeated = google::protobuf::RepeatedPtrField<Message>;

v1::Key ToProto(const NestedKey& key);
// In place, so that the names lie in the arena of `message`.
void ToProto(const NestedKey& key, v1::Key& message);
NestedKey FromProto(const v1::Key& key);

Repeated<v1::Key> ToProto(const std::vector<NestedKey>& keys);
std::vector<NestedKey> FromProto(const Repeated<v1::Key>& keys);

Repeated<v1::DimName> ToProto(const DimNames& names);
DimNames FromProto(const Repeated<v1::DimName>& names);

v1::Kind ToProto(Kind kind);
absl::StatusOr<Kind> FromProto(v1::Kind kind);

v1::Dtype ToProto(c10::ScalarType dtype);
absl::StatusOr<c10::ScalarType> FromProto(v1::Dtype dtype);

v1::Form ToProto(GetAs as);
absl::StatusOr<GetAs> FromProto(v1::Form form);

// A tag from a later release is dropped, which loses no data.
NonTensorValue::Tag FromProto(v1::NonTensorValue::Tag tag);

v1::Padding ToProto(const PadOptions& padding);
PadOptions FromProto(const v1::Padding& padding);

// Asks `options.is_leaf` about each kind of entry. `sort` travels apart.
v1::KeyFilter ToProto(const KeysOptions& options);
absl::StatusOr<KeysOptions> FromProto(const v1::KeyFilter& filter);

// `set` must not be a predicate.
// In place, so that the keys lie in the arena of `message`.
void ToProto(const KeySet& set, v1::KeySet& message);
absl::StatusOr<KeySet> FromProto(const v1::KeySet& set);

v1::Step ToProto(const ViewStep& step);
absl::StatusOr<ViewStep> FromProto(const v1::Step& step);

// kReadOnly if the view has steps.
absl::Status CheckWritable(const v1::View& view);

v1::EntryInfo ToProto(const EntryInfo& info);
absl::StatusOr<EntryInfo> FromProto(const v1::EntryInfo& info, c10::Device device);

}  // namespace tdserve
