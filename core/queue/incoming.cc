#include "core/queue/incoming.h"

#include <algorithm>
#include <numeric>

#include <ATen/ops/from_blob.h>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/device/downloader.h"
#include "core/model/stacking.h"

namespace tdserve {
namespace {

class Splitter {
 public:
  Splitter(int64_t row_count, const InferredKeys& inferred)
      : all_rows_(row_count), inferred_(inferred) {
    std::iota(all_rows_.begin(), all_rows_.end(), 0);
  }

  absl::StatusOr<std::vector<IncomingColumn>> Run(const TensorDict& td) && {
    TD_RETURN_IF_ERROR(AddAll(td));
    return std::move(columns_);
  }

 private:
  absl::Status AddAll(const TensorDict& td) {
    if (td.is_lazy_stack()) return AddMembers(td);
    for (const auto& [name, value] : EntriesOf(td).items()) {
      path_.push_back(name);
      const auto* nested = value.get_if<TensorDict>();
      TD_RETURN_IF_ERROR(nested != nullptr ? AddAll(*nested) : AddLeaf(value, all_rows_));
      path_.pop_back();
    }
    return absl::OkStatus();
  }

  absl::Status AddMembers(const TensorDict& stack) {
    if (stack.stack_dim() != 0 || stack.members().size() != all_rows_.size()) {
      return InContext(Error(Reason::kIncompatible, "expected a lazy stack of ", all_rows_.size(),
                             " members along its first dimension"));
    }
    // Which members have each leaf, in the order in which the leaves first appear.
    std::vector<std::pair<NestedKey, std::vector<int64_t>>> leaves;
    absl::flat_hash_map<NestedKey, size_t> places;
    const KeysOptions options{
        .include_nested = true, .leaves_only = true, .is_leaf = IsLeafNonTensor};
    for (const int64_t row : all_rows_) {
      for (NestedKey& key : stack.members()[row].Keys(options).List()) {
        const auto [place, is_new] = places.try_emplace(key, leaves.size());
        if (is_new) leaves.emplace_back(std::move(key), std::vector<int64_t>());
        leaves[place->second].second.push_back(row);
      }
      TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_queue_columns, std::ssize(leaves), "columns"));
    }
    const size_t depth = path_.size();
    for (auto& [key, rows] : leaves) {
      path_.insert(path_.end(), key.parts().begin(), key.parts().end());
      const absl::StatusOr<Value> joined = JoinMembers(stack, key, rows);
      TD_RETURN_IF_ERROR(joined.ok() ? AddLeaf(*joined, std::move(rows))
                                     : InContext(joined.status()));
      path_.resize(depth);
    }
    return absl::OkStatus();
  }

  // A member's None stands for a tensor that it does not have, and is taken out of `rows`.
  static absl::StatusOr<Value> JoinMembers(const TensorDict& stack, const NestedKey& key,
                                           std::vector<int64_t>& rows) {
    Value::List parts;
    for (const int64_t row : rows) {
      TD_ASSIGN_OR_RETURN(parts.emplace_back(), stack.members()[row].Get(key));
    }
    const bool has_tensors = std::ranges::any_of(parts, IsTensor, &Value::kind);
    Found found{.stack = &stack};
    std::vector<int64_t> kept;
    for (size_t i = 0; i < parts.size(); ++i) {
      const bool is_null =
          parts[i].kind() == Kind::kNonTensorData && parts[i].get<NonTensor>()[0].is_null();
      if (has_tensors && is_null) continue;
      found.members.push_back({.entry = &parts[i]});
      kept.push_back(rows[i]);
    }
    rows = std::move(kept);
    return Materialize(found, CanStack(found) ? GetAs::kStored : GetAs::kJaggedTensor);
  }

  absl::Status AddLeaf(Value leaf, std::vector<int64_t> positions) {
    TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_queue_columns, std::ssize(columns_) + 1, "columns"));
    // As a tensorclass's field that is still None, one None for all rows stands for no column.
    if (leaf.kind() == Kind::kNonTensorData && leaf.get<NonTensor>()[0].is_null())
      return absl::OkStatus();
    const std::optional<ListItems> inferred = inferred_.Find(path_);
    TD_ASSIGN_OR_RETURN(
        leaf, InContext(WithOneDim(std::move(leaf), std::ssize(positions), inferred.has_value())));
    columns_.push_back({KeyOf(path_), {std::move(leaf)}, inferred, std::move(positions)});
    return absl::OkStatus();
  }

  // One plain number or non-tensor value counts for each row.
  static absl::StatusOr<Value> WithOneDim(Value leaf, int64_t count, bool is_inferred) {
    const Shape shape = ShapeOf(leaf);
    if (leaf.kind() == Kind::kNonTensorData) {
      TD_RETURN_IF_ERROR(CheckMetadataRoom(CopiedBytes(leaf.get<NonTensor>(), 0, count)));
      return NonTensor::Stack(std::vector(count, leaf.get<NonTensor>()[0]));
    }
    if (shape.empty() && is_inferred) return DataOf(leaf).expand({count});
    if (!StartsWith(shape, {count})) {
      return Error(Reason::kIncompatible, "expected ", count, " rows, got the shape ",
                   FormatShape(shape));
    }
    if (const auto* data = leaf.get_if<NonTensor>()) return FoldIntoLists(*data, 1);
    return leaf;
  }

  template <typename Outcome>
  Outcome InContext(Outcome outcome) const {
    if (outcome.ok() || path_.empty()) return outcome;
    return WithContext(std::move(outcome), absl::StrCat("column ", KeyOf(path_)));
  }

  std::vector<int64_t> all_rows_;
  const InferredKeys& inferred_;
  std::vector<std::string> path_;
  std::vector<IncomingColumn> columns_;
};

template <typename Number>
std::vector<Cells::Number> NumbersOf(const at::Tensor& on_host) {
  const at::Tensor wide = on_host.to(c10::CppTypeToScalarType<Number>());
  return {wide.const_data_ptr<Number>(), wide.const_data_ptr<Number>() + wide.numel()};
}

}  // namespace

Datum Cells::DatumAt(int64_t row) const {
  if (const auto* data = rows.get_if<NonTensor>()) return DatumOf((*data)[row]);
  if (numbers.empty()) return NoDatum::kOpaque;
  const auto* integer = std::get_if<int64_t>(&numbers[row]);
  return integer != nullptr ? Datum(*integer) : DatumOf(std::get<double>(numbers[row]));
}

bool HasOneNumberPerRow(const Value& leaf) {
  const auto* tensor = leaf.get_if<at::Tensor>();
  // The last two have values that neither an int64 nor a double can stand for.
  return tensor != nullptr && c10::multiply_integers(tensor->sizes().slice(1)) == 1 &&
         !tensor->is_complex() && tensor->scalar_type() != at::kUInt64 &&
         tensor->scalar_type() != at::kFloat4_e2m1fn_x2;
}

absl::Status CopyNumbersToHost(absl::Span<Cells* const> all) {
  Downloader downloader;
  std::vector<std::pair<Cells*, int64_t>> offsets;
  for (Cells* cells : all) {
    if (!HasOneNumberPerRow(cells->rows) || RowCount(cells->rows) == 0) continue;
    offsets.emplace_back(cells, AlignUp(downloader.size()));
    TD_RETURN_IF_ERROR(downloader.Append({DataOf(cells->rows)}, offsets.back().second));
  }
  std::string bytes;
  bytes.reserve(std::max<int64_t>(downloader.size(), 64));  // On the heap, which is aligned.
  while (!downloader.done()) absl::AppendCordToString(downloader.Next(), &bytes);
  for (const auto& [cells, offset] : offsets) {
    const at::Tensor& data = DataOf(cells->rows);
    const at::Tensor on_host =
        at::from_blob(bytes.data() + offset, {data.size(0)}, data.scalar_type());
    cells->numbers =
        data.is_floating_point() ? NumbersOf<double>(on_host) : NumbersOf<int64_t>(on_host);
  }
  return absl::OkStatus();
}

absl::StatusOr<Incoming> Incoming::From(const TensorDict& td, int64_t row_count,
                                        const InferredKeys& inferred) {
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_index_rows, row_count, "rows to write"));
  // Rows without bytes cost their sender nothing.
  TD_RETURN_IF_ERROR(CountNonTensorValues({row_count}).status());
  return CatchErrors([&]() -> absl::StatusOr<Incoming> {
    Incoming incoming{.row_count = row_count};
    TD_ASSIGN_OR_RETURN(incoming.columns, Splitter(row_count, inferred).Run(td));
    std::vector<Cells*> all;
    all.reserve(incoming.columns.size());
    for (IncomingColumn& column : incoming.columns) all.push_back(&column.cells);
    TD_RETURN_IF_ERROR(
        CheckMetadataRoom(static_cast<double>(all.size() * row_count * sizeof(Cells::Number))));
    TD_RETURN_IF_ERROR(CopyNumbersToHost(all));
    return incoming;
  });
}

const IncomingColumn* Incoming::Find(const NestedKey& key) const {
  const auto found = std::ranges::find(columns, key, &IncomingColumn::key);
  return found == columns.end() ? nullptr : &*found;
}

}  // namespace tdserve
