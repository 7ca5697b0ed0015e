#include <algorithm>

#include "core/base/limits.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/node.h"
#include "proto/codec/convert.h"
#include "proto/codec/entries.h"
#include "proto/codec/non_tensor_codec.h"

namespace tdserve {
namespace {

Shape DeclaredShape(const v1::Entry& entry) { return {entry.shape().begin(), entry.shape().end()}; }

// Calls `visit(shape, elements)` for each instance of a tensor, non-tensor or dense entry.
template <typename Visit>
absl::Status ForEachShape(const v1::Entry& entry, int64_t instances, const Visit& visit) {
  Shape shape = DeclaredShape(entry);
  const int64_t varying = std::ranges::count(shape, kRagged);
  if (entry.varying_sizes_size() != varying * instances) {
    return Malformed("shape ", FormatShape(shape), " needs ", varying * instances,
                     " varying sizes, got ", entry.varying_sizes_size());
  }
  auto next_size = entry.varying_sizes().begin();
  int64_t elements = 0;
  for (int64_t instance = 0; instance < instances; ++instance) {
    if (instance == 0 || varying > 0) {
      for (int dim = 0; dim < entry.shape_size(); ++dim) {
        if (entry.shape(dim) == kRagged) shape[dim] = *next_size++;
      }
      TD_ASSIGN_OR_RETURN(elements, CountElements(shape));
    }
    TD_RETURN_IF_ERROR(visit(shape, elements));
  }
  return absl::OkStatus();
}

// The elements of all instances, or some number past any real length.
absl::StatusOr<int64_t> TotalElements(const v1::Entry& entry, int64_t instances) {
  int64_t total = 0;
  TD_RETURN_IF_ERROR(ForEachShape(entry, instances, [&](const Shape&, int64_t elements) {
    total = std::min(total + elements, int64_t{1} << 57);
    return absl::OkStatus();
  }));
  return total;
}

absl::Status CheckLength(const v1::Entry& entry, const v1::Extent& extent, int64_t expected) {
  if (extent.length() == expected) return absl::OkStatus();
  return Malformed("shape ", FormatShape(DeclaredShape(entry)), " needs ", expected, " bytes, got ",
                   extent.length());
}

// The position of a jagged entry's ragged dimension.
absl::StatusOr<int64_t> RaggedDim(const v1::Entry& entry) {
  Shape shape = DeclaredShape(entry);
  const int64_t dim = std::ranges::find(shape, kRagged) - shape.begin();
  if (dim == 0 || dim == std::ssize(shape)) {
    return Malformed("a jagged tensor's shape needs its rows and then one -1, got ",
                     FormatShape(shape));
  }
  shape[dim] = 1;
  TD_RETURN_IF_ERROR(CountElements(shape).status());
  return dim;
}

bool HoldsItems(Kind kind) {
  return kind == Kind::kLazyStack || kind == Kind::kList || kind == Kind::kStridedNestedTensor;
}

bool CanHold(Kind parent, Kind child) {
  if (parent == Kind::kTensorDict) return IsLeafNonTensor(child) || IsTensorDict(child);
  if (parent == Kind::kLazyStack) return IsTensorDict(child);
  if (parent == Kind::kStridedNestedTensor) return child == Kind::kTensor;
  return parent == Kind::kList;
}

}  // namespace

const v1::Extent& ExtentOf(const std::vector<v1::Entry>& entries, const BufferInfo& buffer) {
  return buffer.is_row_offsets ? entries[buffer.entry].row_offsets() : entries[buffer.entry].data();
}

NestedKey KeyOfEntry(const std::vector<v1::Entry>& entries, int index) {
  std::vector<std::string> names;
  while (std::cmp_less(entries[index].parent(), index)) {
    const auto parent = static_cast<int>(entries[index].parent());
    if (entries[parent].kind() == v1::KIND_TENSORDICT) names.push_back(entries[index].key());
    index = parent;
  }
  std::ranges::reverse(names);
  return NestedKey(std::move(names));
}

absl::Status Assembler::InContext(const absl::Status& status, int index) const {
  if (status.ok()) return status;
  const NestedKey key = KeyOfEntry(entries_, index);
  return WithContext(status,
                     key.empty() ? absl::StrCat("entry ", index) : absl::StrCat("key ", key));
}

absl::StatusOr<Assembler> Assembler::Create(std::vector<v1::Entry> entries) {
  if (entries.empty()) return Malformed("a value needs at least one entry");
  Assembler assembler;
  assembler.entries_ = std::move(entries);
  assembler.plans_.resize(assembler.entries_.size());
  int64_t instances = 0;
  double metadata_bytes = 0;
  for (int index = 0; index < std::ssize(assembler.entries_); ++index) {
    TD_RETURN_IF_ERROR(assembler.InContext(assembler.PlanPlace(index), index));
    instances += assembler.plans_[index].instances;
    TD_RETURN_IF_ERROR(
        CheckLimit(&Limits::max_entries, instances, "entries, with those of every member,"));
    TD_RETURN_IF_ERROR(assembler.InContext(assembler.PlanData(index), index));
    const v1::Entry& entry = assembler.entries_[index];
    metadata_bytes +=
        static_cast<double>(assembler.plans_[index].instances * EntryMap::WeightOf(entry.key()));
    if (IsNonTensor(assembler.plans_[index].kind))
      metadata_bytes += static_cast<double>(entry.data().length());
  }
  TD_RETURN_IF_ERROR(CheckMetadataRoom(metadata_bytes));
  return assembler;
}

absl::Status Assembler::PlanPlace(int index) {
  const v1::Entry& entry = entries_[index];
  Plan& plan = plans_[index];
  TD_ASSIGN_OR_RETURN(plan.kind, FromProto(entry.kind()));
  const int64_t repeat = std::max<int64_t>(entry.repeat(), 1);
  if (index == 0) return repeat == 1 ? absl::OkStatus() : Malformed("the root cannot be repeated");
  if (std::cmp_greater_equal(entry.parent(), index)) {
    return Malformed("its parent, ", entry.parent(), ", does not come before it");
  }
  Plan& parent = plans_[entry.parent()];
  if (!CanHold(parent.kind, plan.kind)) {
    return Malformed("a ", KindName(parent.kind), " cannot hold a ", KindName(plan.kind));
  }
  plan.instances = HoldsItems(parent.kind) ? repeat : parent.instances;
  if ((repeat > 1 && !HoldsItems(parent.kind)) ||
      (plan.instances > 1 && (HoldsItems(plan.kind) || plan.kind == Kind::kJaggedTensor))) {
    return Malformed("this ", KindName(plan.kind), " cannot be repeated");
  }
  // A list at the root wraps several whole values.
  plan.depth = entry.parent() == 0 && parent.kind == Kind::kList ? 0 : parent.depth + 1;
  TD_RETURN_IF_ERROR(CheckDepth(plan.depth + (IsTensorDict(plan.kind) ? 1 : 0)));
  parent.children.push_back(index);
  return CheckName(entry.key());
}

absl::Status Assembler::PlanData(int index) {
  const v1::Entry& entry = entries_[index];
  Plan& plan = plans_[index];
  plan.first_buffer = buffers_.size();
  const int64_t length = entry.data().length();
  if (length < 0) return Malformed("its data has a negative length");
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_rank, entry.shape_size(), "dimensions"));
  if (IsTensor(plan.kind)) {
    TD_ASSIGN_OR_RETURN(plan.dtype, FromProto(entry.dtype()));
  } else {
    TD_RETURN_IF_ERROR(CheckBatchSize(DeclaredShape(entry)));
  }
  if (entry.has_same_data_as()) return PlanTie(index);
  if (plan.kind == Kind::kJaggedTensor) {
    TD_RETURN_IF_ERROR(RaggedDim(entry).status());
    TD_RETURN_IF_ERROR(WithContext(
        CheckLength(entry, entry.row_offsets(), (entry.shape(0) + 1) * 8), "row offsets"));
    buffers_.push_back(
        {.entry = index, .is_row_offsets = true, .bytes = entry.row_offsets().length()});
  } else if (plan.kind == Kind::kTensor) {
    TD_ASSIGN_OR_RETURN(const int64_t elements, TotalElements(entry, plan.instances));
    const auto width = static_cast<int64_t>(c10::elementSize(plan.dtype));
    TD_RETURN_IF_ERROR(CheckLength(entry, entry.data(), elements * width));
  } else if (!IsNonTensor(plan.kind)) {
    return length == 0 ? absl::OkStatus() : Malformed("a ", KindName(plan.kind), " has no data");
  }
  buffers_.push_back({.entry = index, .is_tensor_data = IsTensor(plan.kind), .bytes = length});
  return absl::OkStatus();
}

absl::Status Assembler::PlanTie(int index) {
  const v1::Entry& entry = entries_[index];
  const uint32_t other = entry.same_data_as();
  const auto is_one_tensor = [&](size_t at) {
    return plans_[at].kind == Kind::kTensor && plans_[at].instances == 1 &&
           entries_[at].varying_sizes().empty();
  };
  if (std::cmp_greater_equal(other, index) || !is_one_tensor(index) || !is_one_tensor(other) ||
      entries_[other].dtype() != entry.dtype() || entry.data().length() != 0 ||
      DeclaredShape(entries_[other]) != DeclaredShape(entry)) {
    return Malformed("it can share only the data of an earlier tensor of its dtype and shape");
  }
  plans_[index].first_buffer = plans_[other].first_buffer;
  return absl::OkStatus();
}

// Makes the instances of each entry from those of its children.
class Assembler::Builder {
 public:
  Builder(const Assembler& assembler, const std::vector<at::Tensor>& data, c10::Device device)
      : assembler_(assembler), data_(data), device_(device), built_(assembler.entries_.size()) {}

  absl::StatusOr<Value> Run() {
    // Apart from the tensors, which last. Between those each would leave a hole in the heap, and
    // filling such holes makes every later call on many keys miss the cache.
    for (size_t index = 0; index < built_.size(); ++index)
      built_[index].reserve(assembler_.plans_[index].instances);
    for (int index = static_cast<int>(built_.size()) - 1; index >= 0; --index) {
      TD_RETURN_IF_ERROR(assembler_.InContext(
          Build(assembler_.entries_[index], assembler_.plans_[index], built_[index]), index));
      for (const int child : assembler_.plans_[index].children) built_[child] = Value::List();
    }
    return std::move(built_[0][0]);
  }

 private:
  absl::Status Build(const v1::Entry& entry, const Plan& plan, Value::List& out) {
    if (plan.kind == Kind::kTensor) return BuildTensors(entry, plan, out);
    if (IsNonTensor(plan.kind)) return BuildNonTensors(entry, plan, out);
    if (plan.kind == Kind::kTensorDict) return BuildTensorDicts(entry, plan, out);
    if (plan.kind == Kind::kJaggedTensor) {
      TD_ASSIGN_OR_RETURN(out.emplace_back(), BuildJagged(entry, plan));
    } else if (plan.kind == Kind::kLazyStack) {
      TD_ASSIGN_OR_RETURN(out.emplace_back(), BuildStack(entry, Items<TensorDict>(plan)));
    } else if (plan.kind == Kind::kStridedNestedTensor) {
      out.emplace_back(StridedNestedTensor{Items<at::Tensor>(plan)});
    } else if (plan.kind == Kind::kList) {
      out.emplace_back(Items<Value>(plan));
    } else {
      out.resize(plan.instances);
    }
    return absl::OkStatus();
  }

  template <typename T>
  std::vector<T> Items(const Plan& plan) {
    std::vector<T> items;
    for (const int child : plan.children) {
      for (Value& item : built_[child]) {
        if constexpr (std::is_same_v<T, Value>) {
          items.push_back(std::move(item));
        } else {
          items.push_back(std::move(*item.get_if<T>()));
        }
      }
    }
    return items;
  }

  static at::Tensor Typed(const at::Tensor& bytes, c10::ScalarType dtype, int64_t first,
                          c10::IntArrayRef shape) {
    const auto width = static_cast<int64_t>(c10::elementSize(dtype));
    return ViewOf(bytes.storage(), dtype, (bytes.storage_offset() / width) + first, shape);
  }

  absl::Status BuildTensors(const v1::Entry& entry, const Plan& plan, Value::List& out) const {
    int64_t first = 0;
    return ForEachShape(entry, plan.instances, [&](const Shape& shape, int64_t elements) {
      out.emplace_back(Typed(data_[plan.first_buffer], plan.dtype, first, shape));
      first += elements;
      return absl::OkStatus();
    });
  }

  absl::StatusOr<JaggedTensor> BuildJagged(const v1::Entry& entry, const Plan& plan) const {
    TD_ASSIGN_OR_RETURN(const int64_t dim, RaggedDim(entry));
    at::Tensor offsets = Typed(data_[plan.first_buffer], at::kLong, 0, {entry.shape(0) + 1});
    Shape shape = Erased(DeclaredShape(entry), dim);
    shape[0] = HostValues(offsets).back();
    TD_RETURN_IF_ERROR(CheckOffsets(HostValues(offsets), shape[0]));
    TD_ASSIGN_OR_RETURN(const int64_t elements, CountElements(shape));
    const auto width = static_cast<int64_t>(c10::elementSize(plan.dtype));
    TD_RETURN_IF_ERROR(CheckLength(entry, entry.data(), elements * width));
    return JaggedAccess::Make(Typed(data_[plan.first_buffer + 1], plan.dtype, 0, shape),
                              std::move(offsets), dim);
  }

  absl::Status BuildNonTensors(const v1::Entry& entry, const Plan& plan, Value::List& out) const {
    const bool is_stack = plan.kind == Kind::kNonTensorStack;
    TD_ASSIGN_OR_RETURN(std::vector<NonTensorValue> values,
                        DecodeNonTensors(data_[plan.first_buffer]));
    TD_ASSIGN_OR_RETURN(const int64_t elements, TotalElements(entry, plan.instances));
    if (const int64_t expected = is_stack ? elements : plan.instances;
        std::ssize(values) != expected) {
      return Malformed("expected ", expected, " non-tensor values, got ", values.size());
    }
    const NonTensor all = NonTensor::Stack(std::move(values));
    int64_t first = 0;
    return ForEachShape(entry, plan.instances, [&](const Shape& shape, int64_t count) {
      out.emplace_back(NonTensorAccess::Part(all, first, shape, is_stack));
      first += is_stack ? count : 1;
      return absl::OkStatus();
    });
  }

  absl::Status BuildTensorDicts(const v1::Entry& entry, const Plan& plan, Value::List& out) {
    const TensorDictOptions options{.names = FromProto(entry.dim_names()), .device = device_};
    return ForEachShape(
        entry, plan.instances, [&](const Shape& batch_size, int64_t) -> absl::Status {
          TD_RETURN_IF_ERROR(CheckBatchSize(batch_size));
          TD_ASSIGN_OR_RETURN(TensorDict td, TensorDict::Create(batch_size, options));
          EntryMap& entries = Access::Write(td).entries;
          entries.Reserve(plan.children.size());
          for (const int child : plan.children) {
            const std::string& name = assembler_.entries_[child].key();
            Value& value = built_[child][out.size()];
            if (entries.Find(name) != nullptr) return Malformed("it has ", Quote(name), " twice");
            if (!batch_size.empty() && !StartsWith(ShapeOf(value), batch_size)) {
              return Error(Reason::kIncompatible, "the shape of ", Quote(name), ", ",
                           FormatShape(ShapeOf(value)), ", does not start with the batch size ",
                           FormatShape(batch_size));
            }
            entries.Put(name, std::move(value));
          }
          out.emplace_back(std::move(td));
          return absl::OkStatus();
        });
  }

  absl::StatusOr<TensorDict> BuildStack(const v1::Entry& entry,
                                        std::vector<TensorDict> members) const {
    const int64_t stack_dim = entry.stack_dim();
    TensorDict stack;
    if (members.empty()) {
      if (stack_dim >= entry.shape_size() || entry.shape(static_cast<int>(stack_dim)) != 0) {
        return Malformed("a lazy stack of batch size ", FormatShape(DeclaredShape(entry)),
                         " has no members");
      }
      TD_ASSIGN_OR_RETURN(stack, TensorDict::Create(DeclaredShape(entry), {.device = device_}));
      Access::Write(stack).lazy = true;
      Access::Write(stack).stack_dim = stack_dim;
    } else {
      TD_ASSIGN_OR_RETURN(stack, TensorDict::LazyStack(std::move(members), stack_dim));
      TD_RETURN_IF_ERROR(CheckBatchSize(stack.batch_size()));
    }
    if (!entry.dim_names().empty()) {
      DimNames names = FromProto(entry.dim_names());
      TD_RETURN_IF_ERROR(TensorDict::Create(Shape(stack.batch_dims()), {.names = names}).status());
      Access::Write(stack).stack_dim_name = std::move(names[stack_dim]);
    }
    return stack;
  }

  const Assembler& assembler_;
  const std::vector<at::Tensor>& data_;
  c10::Device device_;
  std::vector<Value::List> built_;
};

absl::StatusOr<Value> Assembler::Assemble(const std::vector<at::Tensor>& data,
                                          c10::Device device) const {
  return CatchErrors([&] { return Builder(*this, data, device).Run(); });
}

}  // namespace tdserve
