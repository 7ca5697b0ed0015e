#include "core/ops/get.h"

#include "core/base/text.h"
#include "core/model/stacking.h"
#include "core/ops/pad.h"

namespace tdserve {
namespace {

template <typename T>
absl::StatusOr<T> GetTyped(const TensorDict& td, const NestedKey& key, const GetOptions& options,
                           Kind expected) {
  TD_ASSIGN_OR_RETURN(const Value value, td.Get(key, options));
  if (value.is_none()) return KeyNotFound(key, td);
  return Expect<T>(value, key, expected);
}

}  // namespace

absl::StatusOr<PaddingSide> ParsePaddingSide(std::string_view name) {
  if (name == "right") return PaddingSide::kRight;
  if (name == "left") return PaddingSide::kLeft;
  return Error(Reason::kIncompatible, R"(the padding side must be "left" or "right", got )",
               Quote(name));
}

absl::Status WrongKind(const Value& value, const NestedKey& key, Kind expected) {
  return Error(Reason::kWrongType, "key ", key, " holds a ", KindName(value.kind()), ", not a ",
               KindName(expected));
}

absl::StatusOr<Value> TensorDict::Get(const NestedKey& key) const { return Get(key, {}); }

absl::StatusOr<Value> TensorDict::Get(const NestedKey& key, const GetOptions& options) const {
  TD_RETURN_IF_ERROR(CheckKey(key));
  size_t names_left = 0;
  if (const std::optional<Found> found = Find(*this, key.parts(), &names_left)) {
    PadOptions padding;
    if (options.as == GetAs::kPaddedTensor) {
      TD_ASSIGN_OR_RETURN(const PaddingByKey by_key, PaddingByKey::Of(options.padding, *this));
      padding = by_key.For(key.parts());
    }
    absl::StatusOr<Value> value = Materialize(*found, options.as, padding);
    return value.ok() ? value : WithContext(value.status(), absl::StrCat("key ", key));
  }
  if (options.default_value) return *options.default_value;
  if (names_left == 0) return Value();
  return RunsThroughTensor(key, names_left);
}

absl::StatusOr<at::Tensor> TensorDict::GetTensor(const NestedKey& key) const {
  return GetTyped<at::Tensor>(*this, key, TypedGetOptions(), Kind::kTensor);
}

absl::StatusOr<at::Tensor> TensorDict::GetPadded(const NestedKey& key,
                                                 const PadOptions& options) const {
  return GetTyped<at::Tensor>(*this, key, TypedGetOptions(GetAs::kPaddedTensor, options),
                              Kind::kTensor);
}

absl::StatusOr<JaggedTensor> TensorDict::GetJagged(const NestedKey& key) const {
  return GetTyped<JaggedTensor>(*this, key, TypedGetOptions(GetAs::kJaggedTensor),
                                Kind::kJaggedTensor);
}

absl::StatusOr<NonTensor> TensorDict::GetNonTensor(const NestedKey& key) const {
  return GetTyped<NonTensor>(*this, key, TypedGetOptions(), Kind::kNonTensorData);
}

absl::StatusOr<TensorDict> TensorDict::At(const NestedKey& key) const {
  TD_RETURN_IF_ERROR(CheckKey(key));
  const std::optional<Found> found = Find(*this, key.parts());
  if (!found) return KeyNotFound(key, *this);
  return WithContext(AsTensorDict(*found), absl::StrCat("key ", key));
}

}  // namespace tdserve
