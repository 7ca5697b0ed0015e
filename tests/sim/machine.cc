#include "tests/sim/machine.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <sstream>
#include <utility>

#include <c10/core/AllocatorConfig.h>
#include <c10/core/impl/alloc_cpu.h>

namespace tdserve::sim {
namespace {

constexpr int kPoison = 0xA5;
constexpr size_t kMaxRecentWrites = 256;

// Apart from the Machine, whose mutex a waiting thread keeps, as one in a driver keeps its locks.
constinit std::atomic<bool> is_hung = false;

void Require(bool holds, const char* violation) {
  if (holds) return;
  std::cerr << "simulated device: " << violation << '\n';
  std::abort();
}

bool IsCompute(c10::Stream stream) { return stream.id() == 0; }

}  // namespace

std::optional<int64_t> NumberIn(const char* variable) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  int64_t number = 0;
  if (text != nullptr && std::istringstream(text) >> number) return number;
  return std::nullopt;
}

Machine& Machine::Get() {
  static auto* const machine = new Machine;
  return *machine;
}

void* Machine::Allocate(size_t size, bool pinned) {
  static const std::optional<int64_t> fatal_size = NumberIn("TDSERVE_SIM_FATAL_SIZE");
  static const std::optional<int64_t> hang_size = NumberIn("TDSERVE_SIM_HANG_SIZE");
  const auto wanted = static_cast<int64_t>(size);
  if (wanted == hang_size) SetHung(true);
  failed_ = failed_ || wanted == fatal_size;
  TORCH_CHECK(!failed_, "sim error: an illegal memory access was encountered");

  Block block{.size = size, .allocated = ++ticket_};
  if (!pinned) {
    void* address =
        mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    // libtorch's own reading of PYTORCH_ALLOC_CONF, which CUDA's allocator goes by too.
    const bool expandable =
        c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
    const bool fits =
        address != MAP_FAILED && allocator.Allocate(address, wanted, UsableBytes(), expandable);
    if (!fits && address != MAP_FAILED) munmap(address, size);
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "sim out of memory");
    peak_bytes = std::max(peak_bytes, allocator.allocated_bytes());
    block.address = static_cast<char*>(address);
  }
  block.bytes = static_cast<char*>(c10::alloc_cpu(size));
  std::memset(block.bytes, kPoison, size);
  if (pinned) block.address = block.bytes;
  return blocks_.emplace(block.address, block).first->second.address;
}

void Machine::Free(void* address) {
  const auto removed = blocks_.extract(static_cast<char*>(address));
  const Block& block = removed.mapped();
  Require(block.copies_in_flight == 0, "memory was freed before its copy was known to have ended");
  c10::free_cpu(block.bytes);
  if (block.address == block.bytes) return;
  munmap(block.address, block.size);
  allocator.Free(block.address);
}

int64_t Machine::UsableBytes() const {
  static const char* const file = std::getenv("TDSERVE_SIM_NEIGHBOUR");  // NOLINT(*-mt-unsafe)
  return capacity - (file == nullptr ? 0 : static_cast<int64_t>(std::filesystem::file_size(file)));
}

Block* Machine::Find(const void* address) {
  const auto* wanted = static_cast<const char*>(address);
  const auto after = blocks_.upper_bound(wanted);
  if (after == blocks_.begin()) return nullptr;
  Block& block = std::prev(after)->second;
  return wanted < block.address + block.size ? &block : nullptr;
}

char* Machine::BytesAt(const void* address, size_t size) {
  const Block* block = Find(address);
  Require(block != nullptr, "an address is in no allocation");
  const size_t offset = static_cast<const char*>(address) - block->address;
  Require(size <= block->size - offset, "an access runs past the end of its allocation");
  return block->bytes + offset;
}

void Machine::NoteWrite(const void* address, size_t size) {
  if (size == 0) return;
  Block& block = *Find(address);
  const size_t begin = static_cast<const char*>(address) - block.address;
  block.recent_writes.push_back({begin, begin + size, ++ticket_});
  if (block.recent_writes.size() > kMaxRecentWrites) block.recent_writes.pop_front();
}

void Machine::CheckOrdered(c10::Stream stream, const void* address, size_t size) {
  if (IsCompute(stream)) return;
  const Block& block = *Find(address);
  const Ticket awaited = queues_[stream].compute_awaited;
  Require(awaited >= block.allocated, "a copy stream did not wait for an allocation");
  const size_t begin = static_cast<const char*>(address) - block.address;
  for (const Block::Write& write : block.recent_writes) {
    Require(write.ticket <= awaited || write.end <= begin || write.begin >= begin + size,
            "a copy stream did not wait for a kernel");
  }
}

void Machine::Enqueue(c10::Stream stream, std::function<void()> on_device,
                      std::function<void()> on_host) {
  queues_[stream].work.push_back({++ticket_, std::move(on_device), std::move(on_host)});
}

void Machine::WaitInStream(c10::Stream stream, Mark mark) {
  if (mark.stream == stream) return;
  Ticket& awaited = queues_[stream].compute_awaited;
  if (IsCompute(mark.stream)) awaited = std::max(awaited, mark.ticket);
  Enqueue(stream, [this, mark] { RunOnDevice(mark); }, [this, mark] { RunToHost(mark); });
}

void Machine::RunOnDevice(Mark mark) {
  for (Work& work : queues_[mark.stream].work) {
    if (work.ticket <= mark.ticket && work.on_device) std::exchange(work.on_device, nullptr)();
  }
}

void Machine::RunToHost(Mark mark) {
  RunOnDevice(mark);
  std::deque<Work>& queue = queues_[mark.stream].work;
  while (!queue.empty() && queue.front().ticket <= mark.ticket) {
    const std::function<void()> on_host = std::move(queue.front().on_host);
    queue.pop_front();
    on_host();
  }
}

void Machine::Synchronize(Mark mark) {
  is_hung.wait(true);
  ++counters.syncs;
  RunToHost(mark);
}

void Machine::SynchronizeDevice(c10::DeviceIndex device) {
  is_hung.wait(true);
  ++counters.syncs;
  for (const auto& [stream, queue] : queues_) {
    if (stream.device_index() == device) RunToHost(Record(stream));
  }
}

// Says "not yet" once and then lets the work finish, so that polling ends.
bool Machine::IsDone(Mark mark) {
  if (is_hung) return false;
  const std::deque<Work>& queue = queues_[mark.stream].work;
  const bool done = queue.empty() || queue.front().ticket > mark.ticket;
  RunToHost(mark);
  return done;
}

Counters TakeCounters() { return std::exchange(Locked()->counters, {}); }
// For Python's ctypes.
extern "C" void TdserveSimTakeCounters(Counters* counters) { *counters = TakeCounters(); }

int64_t AllocatedBytes() { return Locked()->allocator.allocated_bytes(); }

int64_t TakePeakBytes() {
  const Locked machine;
  return std::exchange(machine->peak_bytes, machine->allocator.allocated_bytes());
}

void SetCapacity(int64_t bytes) {
  const Locked machine;
  machine->allocator.EmptyCache();
  machine->capacity = bytes;
}

bool TakeContext(int device) { return std::exchange(Locked()->has_context.at(device), false); }

void SetHung(bool hung) {
  is_hung = hung;
  is_hung.notify_all();
}

}  // namespace tdserve::sim
