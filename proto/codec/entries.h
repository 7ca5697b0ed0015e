#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "core/model/join.h"
#include "tdserve/v1/value.pb.h"

// A Value as a flat list of entries and the buffers that hold their data. The wire and the file
// format differ only in where they put the buffers.

namespace tdserve {

// A run of bytes that belongs to an entry. They come in the order of their entries, and a jagged
// tensor's row offsets before its data.
struct BufferInfo {
  int entry = 0;
  bool is_row_offsets = false;
  bool is_tensor_data = false;  // The rest always lives on the host.
  int64_t bytes = 0;
};

const v1::Extent& ExtentOf(const std::vector<v1::Entry>& entries, const BufferInfo& buffer);

struct Disassembled {
  struct Buffer : BufferInfo {
    std::vector<at::Tensor> tensors;  // At least one. Their row-major bytes, one after the other.
  };

  std::vector<v1::Entry> entries;  // Their extents lay the buffers out as one payload.
  std::vector<Buffer> buffers;
  int64_t payload_bytes = 0;
};

// Shares the storage of `value`, and of the `pieces` that its placeholders stand for.
absl::StatusOr<Disassembled> Disassemble(const Value& value, const Pieces& pieces = {});

// Likewise, but large tensors that are the same view of the same memory get one buffer. Only a
// server reads that, from an upload or a checkpoint.
absl::StatusOr<Disassembled> DisassembleTied(const Value& value);

// Rebuilds a Value from entries that nobody has checked yet.
class Assembler {
 public:
  // Checks all that can be checked without the data, except the extents' offsets.
  static absl::StatusOr<Assembler> Create(std::vector<v1::Entry> entries);

  const std::vector<v1::Entry>& entries() const { return entries_; }
  const std::vector<BufferInfo>& buffers() const { return buffers_; }

  // `data` has a uint8 tensor for each of buffers(), aligned for any dtype; tensor data must be on
  // `device`. The result shares its storage.
  absl::StatusOr<Value> Assemble(const std::vector<at::Tensor>& data, c10::Device device) const;

 private:
  class Builder;
  struct Plan {
    Kind kind = Kind::kNone;
    c10::ScalarType dtype = c10::ScalarType::Undefined;
    int64_t instances = 1;
    size_t depth = 0;
    size_t first_buffer = 0;
    std::vector<int> children;
  };

  Assembler() = default;
  absl::Status PlanPlace(int index);
  absl::Status PlanData(int index);
  absl::Status PlanTie(int index);
  absl::Status InContext(const absl::Status& status, int index) const;

  std::vector<v1::Entry> entries_;
  std::vector<Plan> plans_;
  std::vector<BufferInfo> buffers_;
};

// The names on the way to an entry. Members and items add none.
NestedKey KeyOfEntry(const std::vector<v1::Entry>& entries, int index);

}  // namespace tdserve
