#include "core/ops/narrow.h"

#include "core/base/text.h"
#include "core/model/lookup.h"

namespace tdserve {
namespace {

// The first `batch_dims` dimensions are shared with other entries, and so cannot be cut.
absl::StatusOr<at::Tensor> Narrowed(const Found& found, int64_t batch_dims,
                                    const NarrowRange& range) {
  const at::Tensor* tensor = found.entry != nullptr ? found.entry->get_if<at::Tensor>() : nullptr;
  if (tensor == nullptr)
    return Error(Reason::kWrongType, "only a dense tensor outside any lazy stack can be narrowed");
  if (range.dim < -tensor->dim() || range.dim >= tensor->dim()) {
    return Error(Reason::kIndexOutOfRange, "dimension ", range.dim,
                 " is out of range for the shape ", FormatShape(tensor->sizes()));
  }
  const int64_t dim = range.dim < 0 ? range.dim + tensor->dim() : range.dim;
  if (dim < batch_dims) {
    return Error(Reason::kInvalidValue, "dimension ", dim,
                 " belongs to the batch; index the tensordict instead");
  }
  const int64_t size = tensor->size(dim);
  const int64_t start = range.start < 0 ? range.start + size : range.start;
  if (start < 0 || start > size || range.length < 0 || range.length > size - start) {
    return Error(Reason::kIndexOutOfRange, "dimension ", dim, " of size ", size, " has no ",
                 range.length, " positions from ", range.start, " on");
  }
  return tensor->narrow(dim, start, range.length);
}

// Of the tensordict that holds the entry at `path`, which exists. Unused past a lazy stack.
int64_t BatchDimsAround(const TensorDict& td, Path path) {
  const Path above = path.first(path.size() - 1);
  const std::optional<Found> holder = above.empty() ? std::nullopt : Find(td, above);
  return holder ? holder->first().get<TensorDict>().batch_dims() : td.batch_dims();
}

}  // namespace

absl::StatusOr<TensorDict> NarrowLeaves(TensorDict td, absl::Span<const NarrowRange> ranges) {
  for (const NarrowRange& range : ranges) {
    TD_RETURN_IF_ERROR(CheckKey(range.key));
    const Path path = range.key.parts();
    const std::optional<Found> found = Find(td, path);
    if (!found) return KeyNotFound(range.key, td);
    absl::StatusOr<at::Tensor> box = Narrowed(*found, BatchDimsAround(td, path), range);
    if (!box.ok()) return WithContext(box.status(), absl::StrCat("key ", range.key));
    TD_RETURN_IF_ERROR(SetEntry(td, path, *std::move(box)));
  }
  return td;
}

}  // namespace tdserve
