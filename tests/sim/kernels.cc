// The simulated device's operators. Each runs the CPU's kernel, at once, on aliases of its memory.

#include <cstring>
#include <optional>

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "tests/sim/machine.h"

namespace tdserve::sim {
namespace {

using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1);

c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(kSim)->getStream(device);
}

void* BytesOf(const c10::Storage& storage) {
  if (storage.device().is_cpu() || storage.nbytes() == 0) return storage.mutable_data();
  return Locked()->BytesAt(storage.data(), storage.nbytes());
}

// From a tensor's first byte to its last.
size_t SpanOf(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// CPU tensors over the same bytes, which they do not own. Tensors that share a storage still do, so
// the kernels' overlap checks fire.
class Aliases {
 public:
  Tensor Of(const Tensor& tensor) {
    const c10::Storage& source = tensor.storage();
    c10::Storage& storage = storages_[source.unsafeGetStorageImpl()];
    if (!storage) {
      storage = c10::Storage({}, source.nbytes(), c10::DataPtr(BytesOf(source), at::kCPU),
                             c10::GetCPUAllocator(), /*resizable=*/true);
    }
    Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                       tensor.storage_offset());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
  }

 private:
  std::map<const c10::StorageImpl*, c10::Storage> storages_;
};

Tensor Empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, c10::GetAllocator(kSim), kSimKeys,
                                   c10::dtype_or_default(dtype), format);
}

Tensor EmptyStrided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype,
                    optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, c10::GetAllocator(kSim), kSimKeys,
                                           c10::dtype_or_default(dtype));
}

const Tensor& Resize(const Tensor& tensor, at::IntArrayRef size, optional<at::MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter)
  const c10::Storage& storage = tensor.storage();
  const size_t bytes =
      at::detail::computeStorageNbytesContiguous(size, tensor.itemsize(), tensor.storage_offset());
  if (bytes > storage.nbytes()) {
    const c10::DeviceGuard guard(storage.device());
    const c10::Storage larger({}, bytes, c10::GetAllocator(kSim));
    if (storage.nbytes() > 0) std::memcpy(BytesOf(larger), BytesOf(storage), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger.mutable_data_ptr()));
    storage.set_nbytes(bytes);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

// A copy between pinned and device memory. The device does its part when later work needs it, and
// the host sees the bytes only once it has waited.
void EnqueueTransfer(c10::Stream stream, const Tensor& from, const Tensor& to) {
  const Locked machine;
  const std::array blocks = {machine->Find(from.const_data_ptr()),
                             machine->Find(to.const_data_ptr())};
  for (Block* block : blocks) ++block->copies_in_flight;
  const Tensor source = Aliases().Of(from);
  const Tensor target = Aliases().Of(to);
  const Tensor in_transit = to.is_cpu() ? target.clone() : target;
  machine->Enqueue(
      stream, [source, in_transit] { in_transit.copy_(source); },
      [target, in_transit, blocks] {
        target.copy_(in_transit);
        for (Block* block : blocks) --block->copies_in_flight;
      });
}

Tensor Copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  const Locked machine;
  const Tensor& on_device = to.is_cpu() ? from : to;
  const Tensor& other = to.is_cpu() ? to : from;
  const c10::Stream stream = CurrentStream(on_device.device());
  machine->CheckOrdered(stream, on_device.const_data_ptr(), SpanOf(on_device));
  if (other.is_cpu()) {
    ++machine->counters.transfers;
    (to.is_cpu() ? machine->counters.device_to_host_bytes
                 : machine->counters.host_to_device_bytes) += static_cast<int64_t>(to.nbytes());
    if (non_blocking && machine->Find(other.const_data_ptr()) != nullptr) {
      EnqueueTransfer(stream, from, to);
      return to;
    }
    machine->Synchronize(machine->Record(stream));
  } else {
    ++machine->counters.kernels;
    machine->RunOnDevice(machine->Record(stream));
    machine->NoteWrite(to.const_data_ptr(), SpanOf(to));
  }
  Aliases aliases;
  aliases.Of(to).copy_(aliases.Of(from));
  return to;
}

// Rows of a matrix, which may be laid over many allocations and the gaps between them. Those do not
// lie together on the host, so this alone does not run the CPU's kernel.
Tensor& IndexRows(const Tensor& matrix, const c10::List<optional<Tensor>>& indices, Tensor& out) {
  const Tensor rows = indices.get(0).value_or(Tensor());
  TORCH_CHECK(indices.size() == 1 && matrix.dim() == 2 && matrix.stride(1) == 1 &&
                  out.stride(1) == 1 && out.dtype() == matrix.dtype() &&
                  out.sizes() == at::IntArrayRef({rows.numel(), matrix.size(1)}),
              "sim can only index the rows of a matrix");
  TORCH_CHECK(rows.device() == matrix.device() && out.device() == matrix.device(),
              "Expected all tensors to be on the same device");
  const Locked machine;
  ++machine->counters.kernels;
  machine->RunOnDevice(machine->Record(CurrentStream(out.device())));
  const Tensor picks = Aliases().Of(rows).contiguous();
  auto* to = static_cast<char*>(Aliases().Of(out).mutable_data_ptr());
  const int64_t width = matrix.element_size();
  for (const int64_t row : at::IntArrayRef(picks.const_data_ptr<int64_t>(), picks.numel())) {
    TORCH_CHECK(row >= 0 && row < matrix.size(0), "index out of bounds");
    const char* from =
        static_cast<const char*>(matrix.const_data_ptr()) + (row * matrix.stride(0) * width);
    TORCH_CHECK(reinterpret_cast<intptr_t>(from) % width == 0, "misaligned address");
    std::memcpy(to, machine->BytesAt(from, matrix.size(1) * width), matrix.size(1) * width);
    to += out.stride(0) * width;
  }
  machine->NoteWrite(out.const_data_ptr(), SpanOf(out));
  return out;
}

at::Scalar Item(const Tensor& tensor) { return tensor.cpu().item(); }

template <typename Change>
c10::IValue MapTensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  const auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, MapTensors(list.get(i), change));
  return list;
}

// One call of any other operator.
class Launch {
 public:
  explicit Launch(const c10::OperatorHandle& op) : op_(op) {}

  void Run(torch::jit::Stack& stack) {
    const std::vector<c10::Argument>& arguments = op_.schema().arguments();
    const size_t base = stack.size() - arguments.size();
    for (size_t i = 0; i < arguments.size(); ++i)
      stack[base + i] = ToHost(stack[base + i], arguments[i]);

    const Mark now = machine_->Record(CurrentStream(device_));
    ++machine_->counters.kernels;
    HostMustWait(stack.back()) ? machine_->Synchronize(now) : machine_->RunOnDevice(now);
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);

    for (const auto& [tensor, alias] : written_) {
      if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides() ||
          alias.storage().data() != BytesOf(tensor.storage())) {
        const Tensor resized = alias.clone();
        Aliases().Of(Resize(tensor, resized.sizes(), {})).copy_(resized);
      }
      machine_->NoteWrite(tensor.const_data_ptr(), SpanOf(tensor));
    }
    for (size_t i = base; i < stack.size(); ++i) {
      stack[i] = MapTensors(stack[i], [&](const Tensor& result) { return ToDevice(result); });
    }
  }

 private:
  void UseDevice(c10::Device device) {
    if (!std::exchange(has_device_, true)) device_ = device;
    TORCH_CHECK(device == device_, "Expected all tensors to be on the same device, but found ",
                device_, " and ", device, " in ", op_.schema().name());
  }

  c10::IValue ToHost(const c10::IValue& value, const c10::Argument& argument) {
    const c10::AliasInfo* aliasing = argument.alias_info();
    TORCH_CHECK(aliasing == nullptr || aliasing->isWrite(), "sim has no kernel for the view ",
                op_.schema().name());
    if (value.isDevice()) {
      UseDevice(CurrentStream(value.toDevice()).device());
      return c10::Device(at::kCPU);
    }
    return MapTensors(value, [&](const Tensor& tensor) {
      if (tensor.is_cpu() && tensor.dim() == 0 && aliasing == nullptr) return tensor;
      UseDevice(tensor.device());
      TORCH_CHECK(!c10::isFloat8Type(tensor.scalar_type()) &&
                      !c10::isBarebonesUnsignedType(tensor.scalar_type()),
                  op_.schema().name(), " is not implemented for ", tensor.scalar_type());
      Tensor alias = aliases_.Of(tensor);
      if (aliasing != nullptr) written_.emplace_back(tensor, alias);
      return alias;
    });
  }

  Tensor ToDevice(const Tensor& result) const {
    for (const auto& [tensor, alias] : written_) {
      if (alias.is_same(result)) return tensor;
    }
    Tensor tensor = Empty(result.sizes(), result.scalar_type(), {}, device_, {}, {});
    Aliases().Of(tensor).copy_(result);
    return tensor;
  }

  // On a real device, the host waits to learn these operators' output shape or value.
  bool HostMustWait(const c10::IValue& last_argument) const {
    const std::string& name = op_.schema().name();
    if (name == "aten::repeat_interleave") return last_argument.isNone();
    return op_.hasTag(at::Tag::data_dependent_output) || name.find("unique") != std::string::npos ||
           name == "aten::nonzero" || name == "aten::masked_select";
  }

  const Locked machine_;
  const c10::OperatorHandle& op_;
  c10::Device device_ = kSim;
  bool has_device_ = false;
  Aliases aliases_;
  std::vector<std::pair<Tensor, Tensor>> written_;  // Each device tensor and its alias.
};

void Fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Launch(op).Run(*stack); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&Fallback>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("resize_", Resize);
  library.impl("_copy_from", Copy);
  library.impl("index.Tensor_out", IndexRows);
  library.impl("_local_scalar_dense", Item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

// Copy resolves lazy conjugation itself; libtorch's fallback would call it again without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

}  // namespace
}  // namespace tdserve::sim
