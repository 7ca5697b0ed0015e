#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/device/downloader.h"
#include "core/device/uploader.h"
#include "core/memory/memory.h"
#include "proto/codec/entries.h"

namespace tdserve {

// Cuts a Value into chunks of under 4 MiB. Large host tensors are referred to, not copied, and stay
// alive as long as a chunk does. Not thread-safe; dropping it may wait for a copy from the device.
class ValueWriter {
 public:
  static absl::StatusOr<std::unique_ptr<ValueWriter>> Create(const Value& value,
                                                             const Pieces& pieces = {});
  static absl::StatusOr<std::unique_ptr<ValueWriter>> Of(Disassembled parts);

  // Fills the empty `chunk`. There is always a first one.
  absl::Status Next(v1::ValueChunk& chunk);
  bool done() const { return next_entry_ == entries_.size() && payload_.done(); }

  // In place of Next: all the chunks as one, with a copy of the payload.
  absl::StatusOr<v1::ValueChunk> Whole();

  int64_t payload_bytes() const { return payload_.size(); }
  size_t entry_count() const { return entries_.size(); }

  // As Downloader::Pause.
  void Pause() { payload_.Pause(); }

 private:
  ValueWriter() = default;

  std::vector<v1::Entry> entries_;
  size_t next_entry_ = 0;
  Downloader payload_;
};

// Rebuilds a Value from chunks that nobody has checked, writing the payload straight to its final
// memory. That memory is allocated once the entries are complete; small leaves share blocks. Not
// thread-safe; dropping it may wait for a copy to the device.
class ValueReader {
 public:
  explicit ValueReader(c10::Device device) : device_(device) {}

  // Takes the entries out of `chunk`. After a failure the reader must be dropped.
  absl::Status Add(v1::ValueChunk& chunk);

  // For payload that comes apart from the chunks. Bytes that the caller has put into NextRoom are
  // not copied again. That is empty unless the next ones belong in host memory.
  absl::Status AddPayload(std::string_view bytes);
  absl::Span<char> NextRoom() const;

  // kMalformed unless all that was declared has arrived.
  absl::StatusOr<Value> Finish();

  int64_t payload_bytes() const { return payload_bytes_; }
  int64_t received_bytes() const { return position_; }
  bool is_complete() const { return assembler_ && position_ == payload_bytes_; }

  // Gives up the pinned buffers until the next chunk. Throws what libtorch throws.
  void Pause() { uploader_.Finish(); }

 private:
  absl::Status CheckExtents(const Assembler& assembler) const;
  absl::Status AllocateBuffers(const Assembler& assembler);
  void Write(const Assembler& assembler, std::string_view bytes);

  c10::Device device_;
  int64_t entry_count_ = 0;
  int64_t payload_bytes_ = 0;
  std::vector<v1::Entry> entries_;
  MetadataCharge entries_charge_;
  std::optional<Assembler> assembler_;
  std::vector<at::Tensor> buffers_;
  size_t next_buffer_ = 0;
  int64_t position_ = 0;
  Uploader uploader_;
};

// For values that travel inside a request.
absl::StatusOr<v1::ValueChunk> EncodeWhole(const Value& value);
absl::StatusOr<Value> DecodeWhole(v1::ValueChunk chunk, c10::Device device);

}  // namespace tdserve
