#include "core/table/block.h"

#include <algorithm>

#include <absl/functional/function_ref.h>

#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/join.h"
#include "core/model/stacking.h"

namespace tdserve {
namespace {

constexpr int64_t kWeightOfHostItem = 48;

int64_t RowElements(c10::IntArrayRef shape) { return c10::multiply_integers(shape.slice(1)); }

// The rows of a tensor, or of a jagged tensor's packed values, that rows of the entry cover.
int64_t DataRows(const Value& entry, int64_t begin, int64_t end) {
  const auto* jagged = entry.get_if<JaggedTensor>();
  if (jagged == nullptr) return end - begin;
  const c10::IntArrayRef offsets = HostValues(jagged->offsets());
  return offsets[end] - offsets[begin];
}

int64_t DataBytes(const Value& entry, int64_t data_rows) {
  return data_rows * RowElements(DataOf(entry).sizes()) * DataOf(entry).element_size();
}

// `data_rows` says how many rows of a leaf's data to count.
template <typename DataRowsOf>
int64_t Weigh(const TensorDict& block, int64_t rows, const DataRowsOf& data_rows) {
  int64_t weight = block.is_lazy_stack() ? rows * kWeightOfHostItem : 0;
  for (const auto& [name, value] : EntriesOf(block).items()) {
    const Kind kind = value.kind();
    if (IsTensorDict(kind)) weight += Weigh(value.get<TensorDict>(), rows, data_rows);
    if (IsTensor(kind)) weight += DataBytes(value, data_rows(value));
    if (kind == Kind::kJaggedTensor) weight += rows * 8;
    if (kind == Kind::kNonTensorStack)
      weight += rows * RowElements(ShapeOf(value)) * kWeightOfHostItem;
  }
  return weight;
}

// "float32 rows of shape [3]". Without `with_sizes` it gives only their rank.
std::string FormOf(const EntryInfo& entry, size_t row_dims, bool with_sizes) {
  const c10::IntArrayRef shape = c10::IntArrayRef(entry.shape).slice(row_dims);
  const std::string_view type = IsTensor(entry.kind)      ? DtypeName(entry.dtype)
                                : IsNonTensor(entry.kind) ? "non-tensor"
                                                          : "tensordict";
  return absl::StrCat(
      entry.kind == Kind::kJaggedTensor ? "jagged " : "", type, " rows of ",
      with_sizes ? "shape " + FormatShape(shape) : absl::StrCat("rank ", shape.size()));
}

absl::Status Mismatch(Path path, std::string_view expected, std::string_view actual) {
  const std::string subject = path.empty() ? "" : absl::StrCat("key ", KeyOf(path), ": ");
  return Error(Reason::kIncompatible, subject, "expected ", expected, ", got ", actual);
}

class Conformer {
 public:
  explicit Conformer(int64_t model_row) : model_row_(model_row) {}

  absl::StatusOr<TensorDict> Conform(const TensorDict& more, const TensorDict& model) {
    const bool lazy = model.is_lazy_stack();
    TD_RETURN_IF_ERROR(CheckForm(more, model, /*row_dims=*/1, /*with_sizes=*/!lazy));
    if (lazy) return ConformMembers(more, model);
    if (!MembersShareKeys(more))
      return Mismatch(path_, "rows with the same keys", "members whose keys differ");
    Node node = HeaderOf(model);
    node.batch_size[0] = RowCount(more);
    TD_RETURN_IF_ERROR(
        ForEachPair(more, model, [&](const Found& found, const Value& stored) -> absl::Status {
          const bool nest = stored.kind() == Kind::kJaggedTensor && found.entry == nullptr &&
                            found.stack->stack_dim() == 0;
          TD_ASSIGN_OR_RETURN(
              Value value,
              WithContext(Materialize(found, nest ? GetAs::kJaggedTensor : GetAs::kStored),
                          absl::StrCat("key ", KeyOf(path_))));
          if (IsTensorDict(value.kind()) && IsTensorDict(stored.kind())) {
            TD_ASSIGN_OR_RETURN(value, Conform(value.get<TensorDict>(), stored.get<TensorDict>()));
          } else {
            TD_RETURN_IF_ERROR(CheckForm(value, stored, /*row_dims=*/1, /*with_sizes=*/true));
          }
          if (const auto* data = value.get_if<NonTensor>()) {
            TD_RETURN_IF_ERROR(CheckMetadataRoom(
                CopiedBytes(*data, 0, c10::multiply_integers(data->batch_size()))));
          }
          node.entries.Put(path_.back(), std::move(value));
          return absl::OkStatus();
        }));
    return Access::Make(std::move(node));
  }

 private:
  absl::Status CheckForm(const Value& value, const Value& stored, size_t row_dims,
                         bool with_sizes) const {
    const std::string expected = FormOf(InfoOf({.entry = &stored}), row_dims, with_sizes);
    const std::string actual = FormOf(InfoOf({.entry = &value}), row_dims, with_sizes);
    return expected == actual ? absl::OkStatus() : Mismatch(path_, expected, actual);
  }

  // Calls `visit(entry of more, entry of the dense model)` in the model's order.
  absl::Status ForEachPair(const TensorDict& more, const TensorDict& model,
                           absl::FunctionRef<absl::Status(const Found&, const Value&)> visit) {
    for (const std::string& name : SharedNames(more)) {
      if (EntriesOf(model).Find(name) != nullptr) continue;
      path_.push_back(name);
      return Error(Reason::kIncompatible, "key ", KeyOf(path_), " is not among the stored keys");
    }
    for (const auto& [name, stored] : EntriesOf(model).items()) {
      path_.push_back(name);
      const std::optional<Found> found = Find(more, {&name, 1});
      if (!found) return Error(Reason::kIncompatible, "key ", KeyOf(path_), " is missing");
      TD_RETURN_IF_ERROR(visit(*found, stored));
      path_.pop_back();
    }
    return absl::OkStatus();
  }

  // Members may differ in their sizes, but one with other keys would hide those of all.
  absl::Status CheckMember(const TensorDict& member, const TensorDict& model) {
    if (!model.members().empty()) return CheckMember(member, model.members().back());
    if (!member.members().empty()) return CheckMember(member.members().back(), model);
    return ForEachPair(member, model, [&](const Found& found, const Value& stored) {
      if (IsTensorDict(found.entry->kind()) && IsTensorDict(stored.kind())) {
        return CheckMember(found.entry->get<TensorDict>(), stored.get<TensorDict>());
      }
      return CheckForm(*found.entry, stored, /*row_dims=*/0, /*with_sizes=*/false);
    });
  }

  absl::StatusOr<TensorDict> ConformMembers(const TensorDict& more, const TensorDict& model) {
    std::vector<TensorDict> members;
    for (int64_t row = 0; row < RowCount(more); ++row) {
      TD_ASSIGN_OR_RETURN(members.emplace_back(), more.Index(row));
      TD_RETURN_IF_ERROR(CheckMember(
          members.back(), model_row_ >= 0 ? model.members()[model_row_] : members.front()));
    }
    return members.empty() ? JoinRows({model}, {}) : Restack(model, std::move(members), 0);
  }

  int64_t model_row_;
  std::vector<std::string> path_;
};

absl::StatusOr<Value> MakeLeaf(const Value& sample, int64_t capacity, const Value& recent,
                               int64_t begin, int64_t end) {
  const Shape shape = ShapeOf(sample);
  if (IsNonTensor(sample.kind())) {
    TD_ASSIGN_OR_RETURN(const int64_t count, CountNonTensorValues(WithRows(shape, capacity)));
    return NonTensor::Stack(std::vector<NonTensorValue>(count), WithRows(shape, capacity));
  }
  const at::Tensor& data = DataOf(sample);
  const double mean_length = static_cast<double>(data.size(0) + DataRows(recent, begin, end)) /
                             static_cast<double>(shape[0] + end - begin);
  const int64_t data_rows =
      data.size(0) + static_cast<int64_t>(mean_length * static_cast<double>(capacity - shape[0]));
  TD_ASSIGN_OR_RETURN(at::Tensor room, Allocate(WithRows(data.sizes().vec(), data_rows),
                                                data.scalar_type(), data.device()));
  const auto* jagged = sample.get_if<JaggedTensor>();
  if (jagged == nullptr) return room;
  TD_ASSIGN_OR_RETURN(at::Tensor offsets, Allocate({capacity + 1}, at::kLong, at::kCPU));
  offsets.mutable_data_ptr<int64_t>()[0] = 0;
  return JaggedAccess::Make(std::move(room), std::move(offsets), jagged->ragged_dim());
}

void FillLeaf(const Value& room, int64_t end, const Value& more) {
  if (const auto* values = room.get_if<NonTensor>()) {
    NonTensorAccess::Overwrite(*values, end * RowElements(values->batch_size()),
                               more.get<NonTensor>());
    return;
  }
  const int64_t start = DataRows(room, 0, end);
  AsBits(DataOf(room)).narrow(0, start, DataOf(more).size(0)).copy_(AsBits(DataOf(more)));
  if (const auto* jagged = room.get_if<JaggedTensor>()) {
    int64_t* next = jagged->offsets().mutable_data_ptr<int64_t>() + end;
    for (const int64_t offset : HostValues(more.get<JaggedTensor>().offsets()).slice(1))
      *++next = start + offset;
  }
}

}  // namespace

int64_t RowCount(const TensorDict& td) {
  return td.batch_dims() == 0 ? 0 : std::max<int64_t>(td.batch_size()[0], 0);
}

absl::Status CheckStackedByRow(const TensorDict& td) {
  if (td.stack_dim() != 0) {
    return Error(Reason::kIncompatible, "the rows of a lazy stack along dimension ", td.stack_dim(),
                 " cannot be changed");
  }
  for (const auto& [name, value] : EntriesOf(td).items()) {
    const auto* nested = value.get_if<TensorDict>();
    const absl::Status status = nested != nullptr ? CheckStackedByRow(*nested) : absl::OkStatus();
    if (!status.ok()) return WithContext(status, Quote(name));
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorDict> Conform(const TensorDict& more, const TensorDict& model,
                                   int64_t model_row) {
  TD_ASSIGN_OR_RETURN(const TensorDict moved, model.device() ? more.To(*model.device()) : more);
  return Conformer(model_row).Conform(moved, model);
}

absl::StatusOr<TensorDict> MakeBlock(const TensorDict& sample, int64_t capacity,
                                     const TensorDict& recent, int64_t begin, int64_t end) {
  Node node = HeaderOf(sample);
  node.batch_size[0] = capacity;
  if (node.lazy) node.members.resize(capacity);
  for (const auto& [name, value] : EntriesOf(sample).items()) {
    const Value& before = *EntriesOf(recent).Find(name);
    Value room;
    if (const auto* nested = value.get_if<TensorDict>()) {
      TD_ASSIGN_OR_RETURN(room, MakeBlock(*nested, capacity, before.get<TensorDict>(), begin, end));
    } else {
      TD_ASSIGN_OR_RETURN(room, MakeLeaf(value, capacity, before, begin, end));
    }
    node.entries.Put(name, std::move(room));
  }
  return Access::Make(std::move(node));
}

bool HasRoom(const TensorDict& block, int64_t end, const TensorDict& more) {
  return end + RowCount(more) <= RowCount(block) &&
         std::ranges::all_of(EntriesOf(block).items(), [&](const EntryMap::Item& item) {
           const Value& added = *EntriesOf(more).Find(item.name);
           if (const auto* nested = item.value.get_if<TensorDict>())
             return HasRoom(*nested, end, added.get<TensorDict>());
           return added.kind() != Kind::kJaggedTensor ||
                  DataRows(item.value, 0, end) + DataOf(added).size(0) <=
                      DataOf(item.value).size(0);
         });
}

void Fill(const TensorDict& block, int64_t end, const TensorDict& more) {
  if (block.is_lazy_stack())
    std::ranges::copy(more.members(), const_cast<TensorDict*>(block.members().data()) + end);
  for (const auto& [name, room] : EntriesOf(block).items()) {
    const Value& added = *EntriesOf(more).Find(name);
    const auto* nested = room.get_if<TensorDict>();
    nested != nullptr ? Fill(*nested, end, added.get<TensorDict>()) : FillLeaf(room, end, added);
  }
}

int64_t WeightOfRows(const TensorDict& block, int64_t begin, int64_t end) {
  return Weigh(block, end - begin, [&](const Value& leaf) { return DataRows(leaf, begin, end); });
}

int64_t WeightOfBlock(const TensorDict& block) {
  return Weigh(block, RowCount(block), [](const Value& leaf) { return DataOf(leaf).size(0); });
}

int64_t TensorBytesOfRows(const TensorDict& block, int64_t begin, int64_t end) {
  int64_t bytes = 0;
  if (block.is_lazy_stack()) {
    for (const TensorDict& member : block.members().subspan(begin, end - begin))
      bytes += TensorBytes(member);
  }
  for (const auto& [name, value] : EntriesOf(block).items()) {
    if (IsTensor(value.kind())) bytes += DataBytes(value, DataRows(value, begin, end));
    if (const auto* nested = value.get_if<TensorDict>())
      bytes += TensorBytesOfRows(*nested, begin, end);
  }
  return bytes;
}

}  // namespace tdserve
