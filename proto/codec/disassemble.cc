#include <algorithm>

#include "core/base/shape.h"
#include "core/device/staging.h"
#include "core/model/node.h"
#include "proto/codec/convert.h"
#include "proto/codec/entries.h"
#include "proto/codec/non_tensor_codec.h"

namespace tdserve {
namespace {

// Bounds an entry's varying sizes, and so the message that carries it, to about 2 MiB.
constexpr int64_t kMaxVaryingSizes = int64_t{1} << 18;

// Smaller tensors share blocks of memory on the server, where tying them would save little.
constexpr size_t kMinTiedBytes = size_t{1} << 20;

// The instances of one entry.
template <typename T>
using Column = std::vector<const T*>;

c10::IntArrayRef SizesOf(const at::Tensor& tensor) { return tensor.sizes(); }
c10::IntArrayRef SizesOf(const NonTensor& data) { return data.batch_size(); }
c10::IntArrayRef SizesOf(const TensorDict& td) { return td.batch_size(); }

bool Alike(const Value& a, const Value& b);

bool Alike(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.dim() == b.dim();
}

bool Alike(const TensorDict& a, const TensorDict& b) {
  if (a.is_lazy_stack() || b.is_lazy_stack() || a.batch_dims() != b.batch_dims() ||
      Access::Read(a).names != Access::Read(b).names) {
    return false;
  }
  return std::ranges::equal(
      EntriesOf(a).items(), EntriesOf(b).items(),
      [](const auto& x, const auto& y) { return x.name == y.name && Alike(x.value, y.value); });
}

bool Alike(const Value& a, const Value& b) {
  const Kind kind = a.kind();
  if (kind != b.kind()) return false;
  if (kind == Kind::kTensor) return Alike(a.get<at::Tensor>(), b.get<at::Tensor>());
  if (kind == Kind::kTensorDict) return Alike(a.get<TensorDict>(), b.get<TensorDict>());
  return IsNonTensor(kind) &&
         SizesOf(a.get<NonTensor>()).size() == SizesOf(b.get<NonTensor>()).size();
}

int64_t MaxRank(const Value& value) {
  if (!IsLeafNonTensor(value.kind()) && !IsTensorDict(value.kind())) return 0;
  int64_t rank = std::ssize(ShapeOf(value));
  if (const auto* td = value.get_if<TensorDict>()) {
    for (const auto& item : EntriesOf(*td).items()) rank = std::max(rank, MaxRank(item.value));
  }
  return rank;
}

template <typename T>
Column<T> Unwrap(const Column<Value>& values) {
  Column<T> column;
  column.reserve(values.size());
  for (const Value* value : values) column.push_back(value->get_if<T>());
  return column;
}

template <typename T>
void SetShape(const Column<T>& column, v1::Entry& entry) {
  Shape shape = SizesOf(*column.front()).vec();
  for (const T* instance : column) MergeShape(shape, SizesOf(*instance));
  entry.mutable_shape()->Assign(shape.begin(), shape.end());
  if (column.size() == 1) return;
  for (const T* instance : column) {
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (shape[dim] == kRagged) entry.add_varying_sizes(SizesOf(*instance)[dim]);
    }
  }
}

// Each Add fills in the last entry, and appends those below it.
class Disassembler {
 public:
  explicit Disassembler(bool ties) : ties_(ties) {}

  absl::StatusOr<Disassembled> Run(const Value& value) && {
    out_.entries.emplace_back();
    TD_RETURN_IF_ERROR(Add(Column<Value>{&value}));
    return std::move(out_);
  }

 private:
  int Last() const { return static_cast<int>(out_.entries.size()) - 1; }

  v1::Entry& NewChild(int parent) {
    out_.entries.emplace_back().set_parent(parent);
    return out_.entries.back();
  }

  absl::Status AddBuffer(std::vector<at::Tensor> tensors, BufferInfo info) {
    info.entry = Last();
    for (const at::Tensor& tensor : tensors) {
      info.bytes += static_cast<int64_t>(tensor.nbytes());
      if (out_.payload_bytes + info.bytes > int64_t{1} << 61) {
        return Error(Reason::kLimitExceeded, "the value's size overflows");
      }
    }
    if (info.bytes > 0) {
      v1::Entry& entry = out_.entries.back();
      v1::Extent& extent =
          info.is_row_offsets ? *entry.mutable_row_offsets() : *entry.mutable_data();
      extent.set_offset(AlignUp(out_.payload_bytes));
      extent.set_length(info.bytes);
      out_.payload_bytes = extent.offset() + info.bytes;
    }
    out_.buffers.push_back({info, std::move(tensors)});
    return absl::OkStatus();
  }

  absl::Status Add(const Column<Value>& column) {
    const Value& first = *column.front();
    out_.entries.back().set_kind(ToProto(first.kind()));
    if (first.kind() == Kind::kTensor) return Add(Unwrap<at::Tensor>(column));
    if (IsNonTensor(first.kind())) return Add(Unwrap<NonTensor>(column));
    if (IsTensorDict(first.kind())) return Add(Unwrap<TensorDict>(column));
    if (const auto* jagged = first.get_if<JaggedTensor>()) return Add(*jagged);
    if (const auto* list = first.get_if<Value::List>()) return AddItems<Value>(*list);
    if (const auto* nested = first.get_if<StridedNestedTensor>()) {
      return AddItems<at::Tensor>(nested->tensors);
    }
    return absl::OkStatus();
  }

  absl::Status Add(const Column<at::Tensor>& column) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(column.size());
    for (const at::Tensor* tensor : column)
      TD_RETURN_IF_ERROR(InContext(CheckTensor(tensors.emplace_back(*tensor))));
    v1::Entry& entry = out_.entries.back();
    entry.set_kind(v1::KIND_TENSOR);
    entry.set_dtype(ToProto(tensors.front().scalar_type()));
    SetShape(column, entry);
    if (Tie(tensors.front())) return absl::OkStatus();
    return AddBuffer(std::move(tensors), {.is_tensor_data = true});
  }

  // Points the last entry at an earlier one that is the same view of the same memory, if any is.
  bool Tie(const at::Tensor& tensor) {
    if (!ties_ || tensor.nbytes() < kMinTiedBytes) return false;
    const auto [first, is_new] = large_tensors_.try_emplace(
        std::tuple(tensor.const_data_ptr(), tensor.device().str(), tensor.scalar_type(),
                   tensor.sizes().vec(), tensor.strides().vec(), tensor.is_conj(), tensor.is_neg()),
        Last());
    if (!is_new) out_.entries.back().set_same_data_as(first->second);
    return !is_new;
  }

  absl::Status InContext(const absl::Status& status) const {
    if (status.ok()) return status;
    const NestedKey key = KeyOfEntry(out_.entries, Last());
    return key.empty() ? status : WithContext(status, absl::StrCat("key ", key));
  }

  absl::Status Add(const JaggedTensor& jagged) {
    const at::Tensor& packed = JaggedAccess::Packed(jagged);
    TD_RETURN_IF_ERROR(InContext(CheckTensor(packed)));
    const Shape shape = jagged.shape();
    out_.entries.back().set_dtype(ToProto(packed.scalar_type()));
    out_.entries.back().mutable_shape()->Assign(shape.begin(), shape.end());
    TD_RETURN_IF_ERROR(AddBuffer({jagged.offsets()}, {.is_row_offsets = true}));
    return AddBuffer({packed}, {.is_tensor_data = true});
  }

  absl::Status Add(const Column<NonTensor>& column) {
    SetShape(column, out_.entries.back());
    const absl::StatusOr<at::Tensor> bytes = EncodeNonTensors(column);
    return bytes.ok() ? AddBuffer({*bytes}, {}) : InContext(bytes.status());
  }

  absl::Status Add(const Column<TensorDict>& column) {
    const TensorDict& first = *column.front();
    const int self = Last();
    v1::Entry& entry = out_.entries.back();
    entry.set_kind(first.is_lazy_stack() ? v1::KIND_LAZY_STACK : v1::KIND_TENSORDICT);
    entry.set_stack_dim(first.stack_dim());
    SetShape(column, entry);
    if (const DimNames names = first.names(); names != DimNames(names.size())) {
      *entry.mutable_dim_names() = ToProto(names);
    }
    if (first.is_lazy_stack()) return AddItems(first.members());

    Column<Value> below(column.size());
    for (const auto& item : EntriesOf(first).items()) {
      below[0] = &item.value;
      for (size_t i = 1; i < column.size(); ++i) below[i] = EntriesOf(*column[i]).Find(item.name);
      NewChild(self).set_key(item.name);
      TD_RETURN_IF_ERROR(Add(below));
    }
    return absl::OkStatus();
  }

  // Adds members or items, each run of alike ones as a column.
  template <typename T>
  absl::Status AddItems(absl::Span<const T> items) {
    const int parent = Last();
    const bool tied_outside = ties_;
    while (!items.empty()) {
      const size_t longest = std::min<size_t>(
          items.size(), kMaxVaryingSizes / std::max<int64_t>(1, MaxRank(items.front())));
      Column<T> run = {items.data()};
      while (run.size() < longest && Alike(items.front(), items[run.size()])) {
        run.push_back(&items[run.size()]);
      }
      // Only what is not repeated can be tied, and a stack's members are not meant to be.
      ties_ = tied_outside && std::is_same_v<T, Value> && run.size() == 1;
      NewChild(parent).set_repeat(run.size() > 1 ? run.size() : 0);
      TD_RETURN_IF_ERROR(Add(run));
      items.remove_prefix(run.size());
    }
    ties_ = tied_outside;
    return absl::OkStatus();
  }

  using Layout = std::tuple<const void*, std::string, c10::ScalarType, Shape, Shape, bool, bool>;

  bool ties_;
  absl::flat_hash_map<Layout, int> large_tensors_;  // With their entries.
  Disassembled out_;
};

}  // namespace

absl::StatusOr<Disassembled> Disassemble(const Value& value, const Pieces& pieces) {
  TD_ASSIGN_OR_RETURN(Disassembled parts,
                      CatchErrors([&] { return Disassembler(/*ties=*/false).Run(value); }));
  for (Disassembled::Buffer& buffer : parts.buffers) {
    const auto found = pieces.find(buffer.tensors.front().unsafeGetTensorImpl());
    if (found != pieces.end()) buffer.tensors = found->second;
  }
  return parts;
}

absl::StatusOr<Disassembled> DisassembleTied(const Value& value) {
  return CatchErrors([&] { return Disassembler(/*ties=*/true).Run(value); });
}

}  // namespace tdserve
