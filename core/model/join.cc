#include "core/model/join.h"

#include <algorithm>

#include <ATen/ops/cat.h>

#include "core/base/shape.h"
#include "core/device/bulk_copy.h"

namespace tdserve {
namespace {

using Column = absl::Span<const Value* const>;

// at::cat needs no indices from the host and no scratch memory, but launches a kernel for about
// every so many pieces. So it is for few pieces, or for long ones.
constexpr int64_t kPiecesPerLaunch = 64;
constexpr int64_t kMinBytesPerLaunch = int64_t{4} << 20;

bool IsWorthConcatenating(Column column, absl::Span<const RowRun> runs, const at::Tensor& joined) {
  const int64_t launches = 1 + (static_cast<int64_t>(joined.nbytes()) / kMinBytesPerLaunch);
  return !joined.is_cpu() && joined.numel() > 0 &&
         std::ssize(runs) <= launches * kPiecesPerLaunch &&
         std::ranges::all_of(runs, [&](const RowRun& run) {
           const at::Tensor& source = DataOf(*column[run.source]);
           return source.device() == joined.device() && IsPlain(source);
         });
}

// As a narrow of `tensor` that does not go through the dispatcher.
at::Tensor RowsOf(const at::Tensor& tensor, const RowRun& run) {
  if (!IsPlain(tensor)) return tensor.narrow(0, run.start, run.count);
  const int64_t row_elements = c10::multiply_integers(tensor.sizes().slice(1));
  return ViewOf(tensor.storage(), tensor.scalar_type(),
                tensor.storage_offset() + (run.start * row_elements),
                WithRows(tensor.sizes().vec(), run.count));
}

class Joiner {
 public:
  Joiner(absl::Span<const RowRun> runs, const JoinOptions& options)
      : runs_(runs), options_(options) {
    for (const RowRun& run : runs) rows_ += run.count;
  }

  absl::StatusOr<Value> Join(Column column) {
    const Kind kind = column[0]->kind();
    if (IsTensorDict(kind)) {
      std::vector<TensorDict> tds;
      for (const Value* value : column) tds.push_back(value->get<TensorDict>());
      return Join(tds);
    }
    const bool wanted = !options_.wanted || options_.wanted(path_);
    if (IsNonTensor(kind)) return JoinNonTensors(column, wanted);
    if (kind == Kind::kJaggedTensor) return JoinJagged(column, wanted);
    return JoinData(column, runs_, rows_, wanted);
  }

  absl::StatusOr<TensorDict> Join(absl::Span<const TensorDict> tds) {
    Node node = HeaderOf(tds[0]);
    node.batch_size[0] = rows_;
    if (node.lazy) {
      for (const RowRun& run : runs_) {
        const auto members = tds[run.source].members().subspan(run.start, run.count);
        node.members.insert(node.members.end(), members.begin(), members.end());
      }
      if (rows_ > 0) return Restack(tds[0], std::move(node.members), 0);
      std::ranges::replace(node.batch_size, kRagged, 0);
    }
    std::vector<const Value*> column(tds.size());
    for (const auto& item : EntriesOf(tds[0]).items()) {
      for (size_t i = 0; i < tds.size(); ++i) column[i] = EntriesOf(tds[i]).Find(item.name);
      path_.push_back(item.name);
      TD_ASSIGN_OR_RETURN(Value joined, Join(column));
      path_.pop_back();
      node.entries.Put(item.name, std::move(joined));
    }
    return Access::Make(std::move(node));
  }

 private:
  // `runs` counts along the first dimension of each source's DataOf.
  absl::StatusOr<at::Tensor> JoinData(Column column, absl::Span<const RowRun> runs, int64_t total,
                                      bool wanted) const {
    // libtorch refuses views of a placeholder whose storage is empty.
    const auto* filled =
        std::ranges::find_if(column, [](const Value* value) { return DataOf(*value).numel() > 0; });
    const at::Tensor& first = DataOf(filled == column.end() ? *column[0] : **filled);
    if (!wanted) return Placeholder(first, total);
    if (options_.pieces != nullptr && total > 0) {
      at::Tensor placeholder = Placeholder(first, total);
      std::vector<at::Tensor>& pieces = (*options_.pieces)[placeholder.unsafeGetTensorImpl()];
      for (const RowRun& run : runs) pieces.push_back(RowsOf(DataOf(*column[run.source]), run));
      return placeholder;
    }
    TD_ASSIGN_OR_RETURN(at::Tensor joined,
                        AllocateIn(options_.slab, WithRows(first.sizes().vec(), total),
                                   first.scalar_type(), first.device()));
    if (IsWorthConcatenating(column, runs, joined)) {
      std::vector<at::Tensor> pieces;
      for (const RowRun& run : runs)
        pieces.push_back(AsBits(RowsOf(DataOf(*column[run.source]), run)));
      at::Tensor bits = AsBits(joined);
      at::cat_out(bits, pieces);
      return joined;
    }
    const Region target = Region::Of(joined);
    BulkCopy copy(joined);
    int64_t position = 0;
    for (const RowRun& run : runs) {
      const at::Tensor& source = DataOf(*column[run.source]);
      copy.Add(source, Region::Of(source).Narrow(0, run.start, run.count),
               target.Narrow(0, position, run.count));
      position += run.count;
    }
    copy.Flush();
    return joined;
  }

  absl::StatusOr<Value> JoinJagged(Column column, bool wanted) const {
    TD_ASSIGN_OR_RETURN(at::Tensor offsets, Allocate({rows_ + 1}, at::kLong, at::kCPU));
    auto* last = offsets.mutable_data_ptr<int64_t>();
    *last = 0;
    std::vector<RowRun> value_runs;
    value_runs.reserve(runs_.size());
    for (const RowRun& run : runs_) {
      const c10::IntArrayRef from = HostValues(column[run.source]->get<JaggedTensor>().offsets())
                                        .slice(run.start, run.count + 1);
      value_runs.push_back({run.source, from.front(), from.back() - from.front()});
      TD_RETURN_IF_ERROR(CountElements({*last + value_runs.back().count}).status());
      const int64_t shift = *last - from.front();
      for (const int64_t offset : from.slice(1)) *++last = offset + shift;
    }
    TD_ASSIGN_OR_RETURN(at::Tensor packed, JoinData(column, value_runs, *last, wanted));
    return JaggedAccess::Make(std::move(packed), std::move(offsets),
                              column[0]->get<JaggedTensor>().ragged_dim());
  }

  absl::StatusOr<Value> JoinNonTensors(Column column, bool wanted) const {
    const auto& first = column[0]->get<NonTensor>();
    Shape batch_size = WithRows(first.batch_size(), rows_);
    const auto shares_first = [&](const Value* value) {
      return IsOneSharedValue(*value, *column[0]);
    };
    if (std::ranges::all_of(column, shares_first))
      return NonTensorAccess::Part(first, 0, std::move(batch_size), false);
    TD_ASSIGN_OR_RETURN(const int64_t count, CountNonTensorValues(batch_size));
    if (!wanted || count == 0)
      return NonTensor::Stack(std::vector<NonTensorValue>(count), std::move(batch_size));
    const int64_t width = count / rows_;
    double bytes = 0;
    for (const RowRun& run : runs_) {
      bytes +=
          CopiedBytes(column[run.source]->get<NonTensor>(), run.start * width, run.count * width);
      TD_RETURN_IF_ERROR(CheckMetadataRoom(bytes));
    }
    std::vector<NonTensorValue> values;
    values.reserve(count);
    for (const RowRun& run : runs_) {
      const auto& source = column[run.source]->get<NonTensor>();
      for (int64_t i = 0; i < run.count * width; ++i)
        values.push_back(source[(run.start * width) + i]);
    }
    return NonTensor::Stack(std::move(values), std::move(batch_size));
  }

  absl::Span<const RowRun> runs_;
  const JoinOptions& options_;
  int64_t rows_ = 0;
  std::vector<std::string> path_;
};

}  // namespace

absl::StatusOr<TensorDict> JoinRows(absl::Span<const TensorDict> sources,
                                    absl::Span<const RowRun> runs, const JoinOptions& options) {
  return CatchErrors([&] { return Joiner(runs, options).Join(sources); });
}

absl::StatusOr<Value> JoinEntries(absl::Span<const Value* const> sources,
                                  absl::Span<const RowRun> runs, const JoinOptions& options) {
  return CatchErrors([&] { return Joiner(runs, options).Join(sources); });
}

bool HasLazyStack(const TensorDict& td) {
  return td.is_lazy_stack() || std::ranges::any_of(EntriesOf(td).items(), [](const auto& item) {
           const auto* nested = item.value.template get_if<TensorDict>();
           return nested != nullptr && HasLazyStack(*nested);
         });
}

at::Tensor Placeholder(const at::Tensor& tensor, int64_t rows) {
  return Placeholder(tensor, WithRows(tensor.sizes().vec(), rows));
}

at::Tensor Placeholder(const at::Tensor& tensor, const Shape& shape) {
  return ViewOf(tensor.storage(), tensor.scalar_type(), tensor.storage_offset(), shape,
                Shape(shape.size(), 0));
}

}  // namespace tdserve
