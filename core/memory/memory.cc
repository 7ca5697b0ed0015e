#include "core/memory/memory.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>

#include "core/base/backends.h"
#include "core/base/errors.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/memory/host_memory.h"

namespace tdserve {
namespace {

// What a storage takes of the heap beside its bytes: libtorch's record of it, our Charge, and the
// room for aligning it. For tensors of a few elements that is most of what they take.
constexpr int64_t kStorageHeaderBytes = sizeof(c10::StorageImpl) + 176;

int64_t WriteShareOf(int64_t max_bytes) { return max_bytes - (max_bytes / 8); }

thread_local const MemoryBudget::Scope* current_scope = nullptr;

}  // namespace

absl::Status MemoryBudget::Pool::Refusal(int64_t bytes, std::string_view what, Use use,
                                         int64_t share) const {
  return Error(Reason::kOutOfMemory, FormatBytes(bytes), " more would exceed the budget of ", what,
               ": ", FormatBytes(used_bytes), " are in use and ",
               use == Use::kWrite ? "writes" : "reads", " may use ", FormatBytes(share), " (", flag,
               ")");
}

// Bytes taken from a pool, and the memory that they pay for.
class MemoryBudget::Charge {
 public:
  Charge(std::shared_ptr<Pool> pool, int64_t bytes) : pool_(std::move(pool)), bytes_(bytes) {}
  ~Charge() {
    memory_.clear();
    pool_->used_bytes -= bytes_;
  }
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

  static absl::StatusOr<std::unique_ptr<Charge>> Take(const std::shared_ptr<Pool>& pool, Use use,
                                                      int64_t bytes, c10::Device device) {
    const int64_t limit = use == Use::kWrite ? WriteShareOf(pool->max_bytes) : pool->max_bytes;
    int64_t used = pool->used_bytes;
    do {
      if (use != Use::kRestore && bytes > limit - used)
        return pool->Refusal(bytes, device.str(), use, limit);
    } while (!pool->used_bytes.compare_exchange_weak(used, used + bytes));
    return std::make_unique<Charge>(pool, bytes);
  }

  // Makes `storage` own the charge.
  static void Attach(std::unique_ptr<Charge> charge, const c10::Storage& storage) {
    charge->headers_.Add(kStorageHeaderBytes);
    charge->memory_ = std::move(storage.mutable_data_ptr());
    void* data = charge->memory_.get();
    const c10::Device device = charge->memory_.device();
    storage.set_data_ptr_noswap(c10::DataPtr(
        data, charge.release(), [](void* owned) { delete static_cast<Charge*>(owned); }, device));
  }

 private:
  std::shared_ptr<Pool> pool_;
  int64_t bytes_;
  c10::DataPtr memory_;
  MetadataCharge headers_;
};

MemoryBudget::Scope::Scope(const MemoryBudget& budget, Use use)
    : budget_(budget), use_(use), outer_(std::exchange(current_scope, this)) {}

MemoryBudget::Scope::~Scope() { current_scope = outer_; }

MemoryBudget::MemoryBudget(int64_t max_host_bytes, int64_t max_accelerator_bytes,
                           int64_t max_metadata_bytes) {
  host_->max_bytes = max_host_bytes;
  host_->flag = max_accelerator_bytes > 0 ? "--max-host-bytes" : "--max-bytes";
  accelerator_->max_bytes = max_accelerator_bytes;
  accelerator_->flag = "--max-bytes";
  metadata_->max_bytes = max_metadata_bytes;
  metadata_->flag = "--max-metadata-bytes";
}

const std::shared_ptr<MemoryBudget::Pool>& MemoryBudget::PoolOf(c10::Device device) const {
  return device.is_cpu() ? host_ : accelerator_;
}

int64_t MemoryBudget::max_bytes(c10::Device device) const { return PoolOf(device)->max_bytes; }
int64_t MemoryBudget::used_bytes(c10::Device device) const { return PoolOf(device)->used_bytes; }

absl::StatusOr<at::Tensor> Allocate(c10::IntArrayRef shape, c10::ScalarType dtype,
                                    c10::Device device) {
  using Charge = MemoryBudget::Charge;
  TD_RETURN_IF_ERROR(CheckAvailable(device));
  TD_ASSIGN_OR_RETURN(const int64_t elements, CountElements(shape));
  const int64_t bytes = elements * static_cast<int64_t>(c10::elementSize(dtype));
  std::unique_ptr<Charge> charge;
  if (current_scope != nullptr && bytes > 0) {
    TD_ASSIGN_OR_RETURN(charge, Charge::Take(current_scope->budget_.PoolOf(device),
                                             current_scope->use_, bytes, device));
  }
  return CatchErrors([&]() -> absl::StatusOr<at::Tensor> {
    const c10::Storage storage =
        device.is_cpu() ? AllocateOnHost(bytes)
                        : at::empty({bytes}, at::TensorOptions(at::kByte).device(device)).storage();
    if (charge) Charge::Attach(std::move(charge), storage);
    return ViewOf(storage, dtype, 0, shape);
  });
}

absl::Status MemoryBudget::CheckWithinWriteShare(c10::Device device) const {
  return Charge::Take(PoolOf(device), Use::kWrite, 0, device).status();
}

absl::StatusOr<ScratchCharge> ScratchCharge::TakeAs(MemoryBudget::Use use, int64_t bytes,
                                                    c10::Device device) {
  ScratchCharge scratch;
  if (current_scope == nullptr || bytes == 0) return scratch;
  if (current_scope->use_ == MemoryBudget::Use::kRestore) use = MemoryBudget::Use::kRestore;
  const auto& pool = current_scope->budget_.PoolOf(device);
  TD_ASSIGN_OR_RETURN(scratch.charge_, MemoryBudget::Charge::Take(pool, use, bytes, device));
  return scratch;
}

absl::StatusOr<ScratchCharge> ScratchCharge::Take(int64_t bytes, c10::Device device) {
  return WithContext(TakeAs(MemoryBudget::Use::kRead, bytes, device), "scratch memory");
}

ScratchCharge ScratchCharge::Force(int64_t bytes, c10::Device device) {
  return TakeAs(MemoryBudget::Use::kRestore, bytes, device).value();
}

int64_t ScratchCharge::Room(c10::Device device) {
  if (current_scope == nullptr) return INT64_MAX;
  const MemoryBudget& budget = current_scope->budget_;
  return std::max<int64_t>(budget.max_bytes(device) - budget.used_bytes(device), 0);
}

absl::Status AsWrite(absl::FunctionRef<absl::Status()> step) {
  std::optional<MemoryBudget::Scope> scope;
  if (current_scope != nullptr && current_scope->use_ == MemoryBudget::Use::kRead)
    scope.emplace(current_scope->budget_, MemoryBudget::Use::kWrite);
  return CatchErrors(step);
}

int64_t RoomForWrites(c10::Device device) {
  if (current_scope == nullptr) return INT64_MAX;
  const MemoryBudget& budget = current_scope->budget_;
  return std::max<int64_t>(WriteShareOf(budget.max_bytes(device)) - budget.used_bytes(device), 0);
}

bool WouldAllowWrite(int64_t bytes, c10::Device device) {
  return bytes <= RoomForWrites(device) || current_scope->use_ == MemoryBudget::Use::kRestore;
}

absl::Status CheckMetadataRoom(double bytes) {
  if (current_scope == nullptr || current_scope->use_ == MemoryBudget::Use::kRestore)
    return absl::OkStatus();
  const MemoryBudget::Pool& pool = *current_scope->budget_.metadata_;
  const int64_t share = pool.max_bytes / (current_scope->use_ == MemoryBudget::Use::kWrite ? 2 : 1);
  if (bytes <= static_cast<double>(share - pool.used_bytes)) return absl::OkStatus();
  return pool.Refusal(static_cast<int64_t>(std::min(bytes, 1e18)), "keys and non-tensor data",
                      current_scope->use_, share);
}

MetadataCharge& MetadataCharge::operator=(MetadataCharge other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

MetadataCharge::~MetadataCharge() {
  if (pool_) pool_->used_bytes -= bytes_;
}

void MetadataCharge::Add(int64_t bytes) {
  if (bytes > 0 && current_scope != nullptr) {
    if (absl::Status room = CheckMetadataRoom(static_cast<double>(bytes)); !room.ok())
      throw absl::BadStatusOrAccess(std::move(room));
    if (!pool_) {
      pool_ = current_scope->budget_.metadata_;
      bytes += std::exchange(bytes_, 0);
    }
  }
  if (pool_) pool_->used_bytes += bytes;
  bytes_ += bytes;
}

at::Tensor ViewOf(const c10::Storage& storage, c10::ScalarType dtype, int64_t offset,
                  c10::IntArrayRef shape, c10::IntArrayRef strides) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  auto impl = c10::make_intrusive<c10::TensorImpl>(c10::Storage(storage), keys,
                                                   c10::scalarTypeToTypeMeta(dtype));
  if (strides.empty()) {
    impl->set_sizes_contiguous(shape);
  } else {
    impl->set_sizes_and_strides(shape, strides);
  }
  impl->set_storage_offset(offset);
  return at::Tensor(std::move(impl));
}

c10::ScalarType DtypeOfWidth(size_t bytes) {
  switch (bytes) {
    case 1:
      return at::kByte;
    case 2:
      return at::kShort;
    case 4:
      return at::kInt;
    case 8:
      return at::kLong;
    default:
      return at::kComplexDouble;
  }
}

at::Tensor AsBits(const at::Tensor& tensor) {
  if (tensor.is_conj() || tensor.is_neg()) return AsBits(tensor.resolve_conj().resolve_neg());
  return ViewOf(tensor.storage(), DtypeOfWidth(tensor.itemsize()), tensor.storage_offset(),
                tensor.sizes(), tensor.strides());
}

absl::StatusOr<at::Tensor> CopyTo(const at::Tensor& tensor, c10::Device device) {
  TD_ASSIGN_OR_RETURN(at::Tensor copy, Allocate(tensor.sizes(), tensor.scalar_type(), device));
  return CatchErrors([&]() -> absl::StatusOr<at::Tensor> {
    AsBits(copy).copy_(AsBits(tensor));
    return copy;
  });
}

at::Tensor HostTensor(c10::IntArrayRef values) {
  at::Tensor tensor = at::empty({std::ssize(values)}, at::kLong);
  std::ranges::copy(values, tensor.mutable_data_ptr<int64_t>());
  return tensor;
}

}  // namespace tdserve
