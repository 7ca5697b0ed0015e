#include "core/ops/get.h"

#include <algorithm>

#include "core/base/text.h"
#include "core/model/stacking.h"

namespace tdserve {
namespace {

absl::Status PadInto(const TensorDict& td, PadOptions options, Padded& padded) {
  Node node{.batch_size = td.batch_size(), .device = td.device(), .names = td.names()};
  node.batch_size.erase(std::ranges::find(node.batch_size, kRagged), node.batch_size.end());
  node.names.resize(node.batch_size.size());
  for (const TensorDict* level = &td; !level->members().empty(); level = level->members().data()) {
    if (level->stack_dim() != 0) {
      return Error(Reason::kIncompatible, "cannot pad a lazy stack along dimension ",
                   level->stack_dim(), " as a whole; get its entries padded one by one");
    }
  }
  padded.values = Access::Make(std::move(node));
  for (const std::string& name : SharedNames(td)) {
    const std::optional<Found> found = Find(td, {&name, 1});
    if (!found) continue;
    TD_ASSIGN_OR_RETURN(Value value, WithContext(Materialize(*found, GetAs::kPaddedTensor, options),
                                                 NestedKey(name).ToString()));
    Value lengths;
    if (const auto* nested = value.get_if<TensorDict>()) {
      Padded inner;
      TD_RETURN_IF_ERROR(WithContext(PadInto(*nested, options, inner), NestedKey(name).ToString()));
      value = inner.values;
      if (!EntriesOf(inner.lengths).empty()) lengths = inner.lengths;
    } else if (const auto* tensor = value.get_if<at::Tensor>()) {
      TD_ASSIGN_OR_RETURN(at::Tensor sizes, LengthsOf(*found, tensor->sizes(), options.side));
      if (sizes.defined()) lengths = std::move(sizes);
    }
    TD_RETURN_IF_ERROR(padded.values.Set(name, std::move(value)));
    if (!lengths.is_none()) TD_RETURN_IF_ERROR(padded.lengths.Set(name, std::move(lengths)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PaddingSide> ParsePaddingSide(std::string_view name) {
  if (name == "right") return PaddingSide::kRight;
  if (name == "left") return PaddingSide::kLeft;
  return Error(Reason::kIncompatible, R"(the padding side must be "left" or "right", got )",
               Quote(name));
}

absl::Status CheckKind(const Value& value, const NestedKey& key, bool matches, Kind expected) {
  if (matches) return absl::OkStatus();
  if (value.is_none()) return KeyNotFound(key);
  return Error(Reason::kWrongType, "key ", key, " holds a ", KindName(value.kind()), ", not a ",
               KindName(expected));
}

absl::StatusOr<Value> TensorDict::Get(const NestedKey& key) const { return Get(key, {}); }

absl::StatusOr<Value> TensorDict::Get(const NestedKey& key, const GetOptions& options) const {
  TD_RETURN_IF_ERROR(CheckKey(key));
  size_t names_left = 0;
  if (const std::optional<Found> found = Find(*this, key.parts(), &names_left)) {
    absl::StatusOr<Value> value = Materialize(*found, options.as, options.padding);
    return value.ok() ? value : WithContext(value.status(), absl::StrCat("key ", key));
  }
  if (options.default_value) return *options.default_value;
  if (names_left == 0) return Value();
  return RunsThroughTensor(key, names_left);
}

absl::StatusOr<at::Tensor> TensorDict::GetTensor(const NestedKey& key) const {
  return Expect<at::Tensor>(Get(key, TypedGetOptions()), key, Kind::kTensor);
}

absl::StatusOr<at::Tensor> TensorDict::GetPadded(const NestedKey& key, PadOptions options) const {
  return Expect<at::Tensor>(Get(key, TypedGetOptions(GetAs::kPaddedTensor, options)), key,
                            Kind::kTensor);
}

absl::StatusOr<JaggedTensor> TensorDict::GetJagged(const NestedKey& key) const {
  return Expect<JaggedTensor>(Get(key, TypedGetOptions(GetAs::kJaggedTensor)), key,
                              Kind::kJaggedTensor);
}

absl::StatusOr<NonTensor> TensorDict::GetNonTensor(const NestedKey& key) const {
  return Expect<NonTensor>(Get(key, TypedGetOptions()), key, Kind::kNonTensorData);
}

absl::StatusOr<TensorDict> TensorDict::At(const NestedKey& key) const {
  TD_RETURN_IF_ERROR(CheckKey(key));
  const std::optional<Found> found = Find(*this, key.parts());
  if (!found) return KeyNotFound(key);
  return WithContext(AsTensorDict(*found), absl::StrCat("key ", key));
}

absl::StatusOr<Padded> TensorDict::Pad(PadOptions options) const {
  Padded padded;
  TD_RETURN_IF_ERROR(PadInto(*this, options, padded));
  return padded;
}

}  // namespace tdserve
