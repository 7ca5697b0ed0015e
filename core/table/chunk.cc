#include "core/table/chunk.h"

#include <algorithm>

#include "core/base/shape.h"
#include "core/model/rows.h"

namespace tdserve {
namespace {

constexpr int64_t kOffsetBytes = 8;
// A guess at the nodes of a lazy stack's member, and at an empty place for a member or a value.
constexpr int64_t kMemberBytes = 512;
constexpr int64_t kPlaceBytes = 48;

int64_t RowElements(c10::IntArrayRef shape) { return c10::multiply_integers(shape.slice(1)); }

// Of a tensor, or of a jagged tensor's packed values.
int64_t DataRowBytes(const Value& chunk) {
  return RowElements(DataOf(chunk).sizes()) * DataOf(chunk).element_size();
}

// How many rows of that data the chunk's rows cover.
int64_t DataRows(const Value& chunk, int64_t begin, int64_t end) {
  const auto* jagged = chunk.get_if<JaggedTensor>();
  if (jagged == nullptr) return end - begin;
  const c10::IntArrayRef offsets = HostValues(jagged->offsets());
  return offsets[end] - offsets[begin];
}

// The sum of `of_member` over a lazy stack's rows, or of `of_entry` over a dense one's entries.
template <typename OfMember, typename OfEntry>
int64_t Sum(const TensorDict& td, int64_t begin, int64_t end, OfMember of_member,
            OfEntry of_entry) {
  int64_t sum = 0;
  if (td.is_lazy_stack()) {
    for (const TensorDict& member : td.members().subspan(begin, end - begin))
      sum += of_member(member);
  }
  for (const auto& item : EntriesOf(td).items()) sum += of_entry(item.value, begin, end);
  return sum;
}

}  // namespace

int64_t RowCount(const TensorDict& td) {
  return td.batch_dims() == 0 ? 0 : std::max<int64_t>(td.batch_size()[0], 0);
}

int64_t RowCount(const Value& chunk) {
  if (const auto* tensor = chunk.get_if<at::Tensor>()) return tensor->size(0);
  if (const auto* jagged = chunk.get_if<JaggedTensor>()) return jagged->size();
  if (const auto* data = chunk.get_if<NonTensor>()) return data->batch_size()[0];
  return RowCount(chunk.get<TensorDict>());
}

int64_t TensorBytesOfRows(const Value& chunk, int64_t begin, int64_t end) {
  if (const auto* td = chunk.get_if<TensorDict>())
    return Sum(*td, begin, end, TensorBytes, TensorBytesOfRows);
  return IsTensor(chunk.kind()) ? DataRows(chunk, begin, end) * DataRowBytes(chunk) : 0;
}

int64_t NonTensorBytesOfRows(const Value& chunk, int64_t begin, int64_t end) {
  if (const auto* td = chunk.get_if<TensorDict>())
    return Sum(*td, begin, end, NonTensorBytes, NonTensorBytesOfRows);
  const auto* data = chunk.get_if<NonTensor>();
  if (data == nullptr || begin == end) return 0;
  if (!data->is_stack()) return static_cast<int64_t>(CopiedBytes(*data, 0, 1));
  const int64_t width = RowElements(data->batch_size());
  return static_cast<int64_t>(CopiedBytes(*data, begin * width, (end - begin) * width));
}

int64_t WeightOfRows(const Value& chunk, int64_t begin, int64_t end) {
  if (const auto* td = chunk.get_if<TensorDict>()) {
    const auto of_member = [](const TensorDict& member) {
      return kMemberBytes + TensorBytes(member) + NonTensorBytes(member);
    };
    return Sum(*td, begin, end, of_member, WeightOfRows);
  }
  return TensorBytesOfRows(chunk, begin, end) + NonTensorBytesOfRows(chunk, begin, end) +
         (chunk.kind() == Kind::kJaggedTensor ? (end - begin) * kOffsetBytes : 0);
}

int64_t SpareWeight(const Value& chunk, int64_t rows, int64_t weight) {
  const int64_t spare_rows = RowCount(chunk) - rows;
  if (chunk.kind() == Kind::kNonTensorData) return 0;
  if (!IsTensor(chunk.kind()))
    return spare_rows * std::max(weight / std::max<int64_t>(rows, 1), kPlaceBytes);
  return ((DataOf(chunk).size(0) - DataRows(chunk, 0, rows)) * DataRowBytes(chunk)) +
         (chunk.kind() == Kind::kJaggedTensor ? spare_rows * kOffsetBytes : 0);
}

bool SharesItsStorage(const Value& chunk) {
  return IsTensor(chunk.kind()) &&
         DataOf(chunk).storage().nbytes() > DataOf(chunk).nbytes() + (DataOf(chunk).nbytes() / 20);
}

absl::StatusOr<Value> WithoutRows(const Value& chunk) {
  if (chunk.kind() == Kind::kNonTensorData)
    return NonTensor::Shared(chunk.get<NonTensor>()[0], WithRows(ShapeOf(chunk), 0));
  return JoinEntries({&chunk}, {});
}

absl::StatusOr<Value> AsPlain(const Value& chunk, const Value& model) {
  if (!IsTensor(chunk.kind())) return chunk;
  const c10::Device device = DataOf(model).device();
  if (IsPlain(DataOf(chunk)) && DataOf(chunk).device() == device) return chunk;
  TD_ASSIGN_OR_RETURN(at::Tensor copy, CopyTo(DataOf(chunk), device));
  return WithData(chunk, std::move(copy));
}

absl::StatusOr<std::vector<Value>> SplitIntoBlocks(const Value& chunk) {
  const int64_t rows = RowCount(chunk);
  // Rows without bytes cost nothing to keep, however many there are.
  if (chunk.kind() == Kind::kTensor && DataOf(chunk).numel() == 0) return std::vector{chunk};
  // One shared value can claim billions of rows, so the list is paid for before it is made.
  TD_RETURN_IF_ERROR(CheckMetadataRoom(static_cast<double>(rows) / kMaxBlockRows * kMemberBytes));
  std::shared_ptr<Slab> slab;
  if (IsTensor(chunk.kind()) && DataOf(chunk).numel() > 0)
    slab = std::make_shared<Slab>(DataOf(chunk));
  std::vector<Value> blocks;
  for (int64_t start = 0; start < rows;) {
    int64_t count = std::min(rows - start, kMaxBlockRows);
    while (count > 1 && WeightOfRows(chunk, start, start + count) > kMaxBlockBytes) count /= 2;
    if (count == rows) return std::vector{chunk};
    // A slice of strings would keep all the others.
    TD_ASSIGN_OR_RETURN(Value block, chunk.kind() == Kind::kNonTensorStack
                                         ? JoinEntries({&chunk}, {{0, start, count}})
                                         : SliceEntry(chunk, start, count));
    if (slab != nullptr) {
      const at::Tensor& data = DataOf(block);
      block = WithData(block, ViewOf(slab->LendNext(static_cast<int64_t>(data.nbytes())),
                                     data.scalar_type(), 0, data.sizes()));
    }
    blocks.push_back(std::move(block));
    start += count;
  }
  return blocks;
}

absl::StatusOr<Value> MakeRoom(const Value& model, int64_t rows, int64_t weight, Slab* slab) {
  if (const auto* stack = model.get_if<TensorDict>()) {
    Node node = HeaderOf(*stack);
    node.batch_size[0] = rows;
    node.members.resize(rows);
    return Access::Make(std::move(node));
  }
  if (IsNonTensor(model.kind())) {
    const Shape shape = WithRows(ShapeOf(model), rows);
    TD_ASSIGN_OR_RETURN(const int64_t count, CountNonTensorValues(shape));
    return NonTensor::Stack(std::vector<NonTensorValue>(count), shape);
  }
  const at::Tensor& data = DataOf(model);
  const auto* jagged = model.get_if<JaggedTensor>();
  int64_t data_rows = rows;
  if (jagged != nullptr) {
    data_rows = std::max<int64_t>(weight - (rows * kOffsetBytes), 0) /
                std::max<int64_t>(DataRowBytes(model), 1);
  }
  TD_ASSIGN_OR_RETURN(at::Tensor room, AllocateIn(slab, WithRows(data.sizes().vec(), data_rows),
                                                  data.scalar_type(), data.device()));
  if (jagged == nullptr) return room;
  TD_ASSIGN_OR_RETURN(at::Tensor offsets, Allocate({rows + 1}, at::kLong, at::kCPU));
  offsets.mutable_data_ptr<int64_t>()[0] = 0;
  return JaggedAccess::Make(std::move(room), std::move(offsets), jagged->ragged_dim());
}

bool HasRoom(const Value& room, int64_t end, const Value& more) {
  return end + RowCount(more) <= RowCount(room) &&
         (more.kind() != Kind::kJaggedTensor ||
          DataRows(room, 0, end) + DataOf(more).size(0) <= DataOf(room).size(0));
}

void Fill(const Value& room, int64_t end, const Value& more) {
  if (const auto* stack = room.get_if<TensorDict>()) {
    std::ranges::copy(more.get<TensorDict>().members(),
                      const_cast<TensorDict*>(stack->members().data()) + end);
    return;
  }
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

}  // namespace tdserve
