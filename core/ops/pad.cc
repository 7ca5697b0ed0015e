#include "core/ops/pad.h"

#include <algorithm>

#include "core/base/shape.h"
#include "core/model/stacking.h"

namespace tdserve {
namespace {

// The largest size of any member in each dimension.
absl::StatusOr<Shape> PaddedBatchSize(const TensorDict& td) {
  if (td.members().empty()) return td.batch_size();
  if (td.stack_dim() != 0) {
    return Error(Reason::kIncompatible, "cannot pad a lazy stack along dimension ", td.stack_dim(),
                 " as a whole; get its entries padded one by one");
  }
  Shape largest(td.batch_dims() - 1, 0);
  for (const TensorDict& member : td.members()) {
    TD_ASSIGN_OR_RETURN(const Shape sizes, PaddedBatchSize(member));
    for (size_t dim = 0; dim < sizes.size(); ++dim)
      largest[dim] = std::max(largest[dim], sizes[dim]);
  }
  return Inserted(std::move(largest), 0, std::ssize(td.members()));
}

absl::StatusOr<Padded> PadAll(const TensorDict& td, const PaddingByKey& by_key,
                              std::vector<std::string>& path);

// The padded entry and its lengths, which are none if it has none.
absl::StatusOr<std::pair<Value, Value>> PadEntry(const Found& found, const Shape& batch_size,
                                                 bool is_ragged, const PaddingByKey& by_key,
                                                 std::vector<std::string>& path) {
  const PadOptions options = by_key.For(path);
  TD_ASSIGN_OR_RETURN(Value value, is_ragged && found.All(IsNonTensor)
                                       ? PadNonTensors(found, batch_size, options.side)
                                       : Materialize(found, GetAs::kPaddedTensor, options));
  Value lengths;
  if (const auto* nested = value.get_if<TensorDict>()) {
    TD_ASSIGN_OR_RETURN(const Padded inner, PadAll(*nested, by_key, path));
    value = inner.values;
    if (!EntriesOf(inner.lengths).empty()) lengths = inner.lengths;
  } else if (const auto* tensor = value.get_if<at::Tensor>()) {
    TD_ASSIGN_OR_RETURN(at::Tensor sizes, LengthsOf(found, tensor->sizes(), options.side));
    if (sizes.defined()) lengths = std::move(sizes);
  }
  return std::pair(std::move(value), std::move(lengths));
}

absl::StatusOr<Padded> PadAll(const TensorDict& td, const PaddingByKey& by_key,
                              std::vector<std::string>& path) {
  TD_ASSIGN_OR_RETURN(const Shape batch_size, PaddedBatchSize(td));
  TD_RETURN_IF_ERROR(CheckBatchSize(batch_size));
  Padded padded;
  TD_ASSIGN_OR_RETURN(padded.values,
                      TensorDict::Create(batch_size, {.names = td.names(), .device = td.device()}));
  for (const std::string& name : SharedNames(td)) {
    const std::optional<Found> found = Find(td, {&name, 1});
    if (!found) continue;
    path.push_back(name);
    TD_ASSIGN_OR_RETURN(
        auto entry,
        WithContext(PadEntry(*found, batch_size, batch_size != td.batch_size(), by_key, path),
                    NestedKey(name).ToString()));
    path.pop_back();
    auto& [value, lengths] = entry;
    TD_RETURN_IF_ERROR(padded.values.Set(name, std::move(value)));
    if (!lengths.is_none()) TD_RETURN_IF_ERROR(padded.lengths.Set(name, std::move(lengths)));
  }
  return padded;
}

}  // namespace

absl::StatusOr<PaddingByKey> PaddingByKey::Of(const PadOptions& options, const TensorDict& td) {
  PaddingByKey by_key;
  by_key.otherwise_ = {.side = options.side, .value = options.value};
  for (const auto& [key, value] : options.by_key) {
    TD_RETURN_IF_ERROR(CheckKey(key));
    const bool is_new = by_key.values_.insert_or_assign(key, value).second;
    if (is_new && PresenceOf(td, key.parts()) == Presence::kNowhere)
      return WithContext(KeyNotFound(key, td), "a padding value");
  }
  return by_key;
}

PadOptions PaddingByKey::For(Path path) const {
  for (; !values_.empty() && !path.empty(); path.remove_suffix(1)) {
    if (const auto found = values_.find(KeyOf(path)); found != values_.end())
      return {.side = otherwise_.side, .value = found->second};
  }
  return otherwise_;
}

absl::StatusOr<Padded> TensorDict::Pad(const PadOptions& options) const {
  TD_ASSIGN_OR_RETURN(const PaddingByKey by_key, PaddingByKey::Of(options, *this));
  std::vector<std::string> path;
  return CatchErrors([&] { return PadAll(*this, by_key, path); });
}

}  // namespace tdserve
