#include "proto/codec/value_stream.h"

#include <algorithm>

#include "core/base/errors.h"
#include "core/base/limits.h"

namespace tdserve {
namespace {

// A chunk takes entries until it has this many bytes of them, and payload only if it has fewer.
constexpr size_t kEntryBytesPerChunk = size_t{1} << 20;

// A larger leaf gets a storage of its own, so that it is freed as soon as it is dropped.
constexpr int64_t kMaxPackedLeafBytes = int64_t{1} << 20;
constexpr int64_t kMaxBlockBytes = int64_t{16} << 20;

}  // namespace

absl::StatusOr<std::unique_ptr<ValueWriter>> ValueWriter::Create(const Value& value,
                                                                 const Pieces& pieces) {
  TD_ASSIGN_OR_RETURN(Disassembled parts, Disassemble(value, pieces));
  return Of(std::move(parts));
}

absl::StatusOr<std::unique_ptr<ValueWriter>> ValueWriter::Of(Disassembled parts) {
  std::unique_ptr<ValueWriter> writer(new ValueWriter);
  for (const Disassembled::Buffer& buffer : parts.buffers) {
    TD_RETURN_IF_ERROR(
        writer->payload_.Append(buffer.tensors, ExtentOf(parts.entries, buffer).offset()));
  }
  writer->entries_ = std::move(parts.entries);
  return writer;
}

absl::Status ValueWriter::Next(v1::ValueChunk& chunk) {
  if (next_entry_ == 0) {
    chunk.set_entry_count(std::ssize(entries_));
    chunk.set_payload_bytes(payload_.size());
  }
  size_t entry_bytes = 0;
  while (next_entry_ < entries_.size() && entry_bytes < kEntryBytesPerChunk) {
    entry_bytes += entries_[next_entry_].ByteSizeLong() + 4;
    *chunk.add_entries() = std::move(entries_[next_entry_++]);
  }
  if (entry_bytes >= kEntryBytesPerChunk || payload_.done()) return absl::OkStatus();
  return CatchErrors([&] {
    chunk.set_payload(payload_.Next());
    return absl::OkStatus();
  });
}

absl::Status ValueReader::Add(v1::ValueChunk& chunk) {
  if (entry_count_ == 0) {
    entry_count_ = chunk.entry_count();
    payload_bytes_ = chunk.payload_bytes();
    if (entry_count_ < 1 || payload_bytes_ < 0) {
      return Malformed(
          "a value's first chunk must declare its entry_count, at "
          "least 1, and its payload_bytes");
    }
    TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_entries, entry_count_, "entries"));
  }
  if (chunk.entries_size() > (assembler_ ? 0 : entry_count_ - std::ssize(entries_))) {
    return Malformed("more than the declared ", entry_count_, " entries arrived");
  }
  size_t entry_bytes = 0;
  for (const v1::Entry& entry : chunk.entries())
    entry_bytes += sizeof(entry) +
                   (sizeof(int64_t) * (entry.shape_size() + entry.varying_sizes_size())) +
                   (sizeof(v1::DimName) * entry.dim_names_size()) + entry.ByteSizeLong();
  TD_RETURN_IF_ERROR(CheckMetadataRoom(static_cast<double>(entry_bytes)));
  entries_charge_.Add(static_cast<int64_t>(entry_bytes));
  for (v1::Entry& entry : *chunk.mutable_entries()) entries_.push_back(std::move(entry));
  if (std::ssize(entries_) == entry_count_) {
    TD_ASSIGN_OR_RETURN(Assembler assembler, Assembler::Create(std::exchange(entries_, {})));
    TD_RETURN_IF_ERROR(CheckExtents(assembler));
    TD_RETURN_IF_ERROR(AllocateBuffers(assembler));
    assembler_ = std::move(assembler);
  }
  for (const std::string_view bytes : chunk.payload().Chunks())
    TD_RETURN_IF_ERROR(AddPayload(bytes));
  return absl::OkStatus();
}

absl::Status ValueReader::AddPayload(std::string_view bytes) {
  if (!assembler_) return Malformed("payload arrived before the last entry");
  if (std::ssize(bytes) > payload_bytes_ - position_)
    return Malformed("more than the declared ", payload_bytes_, " payload bytes arrived");
  return CatchErrors([&, &assembler = *assembler_] {
    Write(assembler, bytes);
    return absl::OkStatus();
  });
}

absl::Span<char> ValueReader::NextRoom() const {
  if (!assembler_ || next_buffer_ == buffers_.size() || !buffers_[next_buffer_].is_cpu()) return {};
  const BufferInfo& info = assembler_->buffers()[next_buffer_];
  const int64_t filled = position_ - ExtentOf(assembler_->entries(), info).offset();
  if (filled < 0 || filled >= info.bytes) return {};
  return {static_cast<char*>(buffers_[next_buffer_].mutable_data_ptr()) + filled,
          static_cast<size_t>(info.bytes - filled)};
}

absl::Status ValueReader::CheckExtents(const Assembler& assembler) const {
  int64_t end = 0;
  for (const BufferInfo& buffer : assembler.buffers()) {
    if (buffer.bytes == 0) continue;
    const int64_t offset = ExtentOf(assembler.entries(), buffer).offset();
    std::string_view fault;
    if (offset % kAlignment != 0) {
      fault = "do not start at a multiple of 16";
    } else if (offset < end) {
      fault = "start before the previous entry's end";
    } else if (buffer.bytes > payload_bytes_ - offset) {
      fault = "end after the payload";
    }
    if (!fault.empty()) {
      return Malformed("key ", KeyOfEntry(assembler.entries(), buffer.entry), ": its ",
                       buffer.bytes, " bytes at offset ", offset, " ", fault);
    }
    end = offset + buffer.bytes;
  }
  if (payload_bytes_ - end < kAlignment) return absl::OkStatus();
  return Malformed("the entries account for ", end, " bytes of a payload of ", payload_bytes_);
}

absl::Status ValueReader::AllocateBuffers(const Assembler& assembler) {
  const std::vector<BufferInfo>& infos = assembler.buffers();
  buffers_.resize(infos.size());
  std::vector<std::pair<size_t, int64_t>> packed;  // Each buffer and its offset in the open block.
  int64_t block_bytes = 0;
  const auto close_block = [&]() -> absl::Status {
    if (packed.empty()) return absl::OkStatus();
    TD_ASSIGN_OR_RETURN(const at::Tensor block, Allocate({block_bytes}, at::kByte, device_));
    for (const auto& [index, offset] : packed) {
      buffers_[index] = ViewOf(block.storage(), at::kByte, offset, {infos[index].bytes});
    }
    packed.clear();
    block_bytes = 0;
    return absl::OkStatus();
  };
  for (size_t index = 0; index < infos.size(); ++index) {
    const BufferInfo& info = infos[index];
    if (!info.is_tensor_data || info.bytes > kMaxPackedLeafBytes) {
      TD_ASSIGN_OR_RETURN(buffers_[index], Allocate({info.bytes}, at::kByte,
                                                    info.is_tensor_data ? device_ : at::kCPU));
      continue;
    }
    if (block_bytes + info.bytes > kMaxBlockBytes) TD_RETURN_IF_ERROR(close_block());
    packed.emplace_back(index, AlignUp(block_bytes));
    block_bytes = AlignUp(block_bytes) + info.bytes;
  }
  return close_block();
}

void ValueReader::Write(const Assembler& assembler, std::string_view bytes) {
  const int64_t start = position_;
  position_ += std::ssize(bytes);
  for (; next_buffer_ < buffers_.size(); ++next_buffer_) {
    const BufferInfo& info = assembler.buffers()[next_buffer_];
    if (info.bytes == 0) continue;
    const int64_t offset = ExtentOf(assembler.entries(), info).offset();
    const int64_t from = std::max(offset, start);
    const int64_t to = std::min(offset + info.bytes, position_);
    if (from < to) {
      const at::Tensor& buffer = buffers_[next_buffer_];
      uploader_.Write(buffer.storage(), buffer.storage_offset() + from - offset,
                      bytes.substr(from - start, to - from));
    }
    if (offset + info.bytes > position_) return;
  }
}

absl::StatusOr<Value> ValueReader::Finish() {
  if (!assembler_) {
    return Malformed("the value was cut off after ", entries_.size(), " of ",
                     std::max<int64_t>(entry_count_, 1), " entries");
  }
  if (position_ < payload_bytes_) {
    return Malformed("the value was cut off after ", position_, " of ", payload_bytes_, " bytes");
  }
  return CatchErrors([&, &assembler = *assembler_] {
    uploader_.Finish();
    return assembler.Assemble(std::exchange(buffers_, {}), device_);
  });
}

absl::StatusOr<v1::ValueChunk> EncodeWhole(const Value& value) {
  TD_ASSIGN_OR_RETURN(const std::unique_ptr<ValueWriter> writer, ValueWriter::Create(value));
  return writer->Whole();
}

absl::StatusOr<v1::ValueChunk> ValueWriter::Whole() {
  v1::ValueChunk whole;
  std::string payload;
  while (!done()) {
    v1::ValueChunk chunk;
    TD_RETURN_IF_ERROR(Next(chunk));
    absl::AppendCordToString(chunk.payload(), &payload);
    chunk.clear_payload();
    whole.MergeFrom(chunk);
  }
  whole.set_payload(absl::Cord(std::move(payload)));
  return whole;
}

absl::StatusOr<Value> DecodeWhole(v1::ValueChunk chunk, c10::Device device) {
  ValueReader reader(device);
  TD_RETURN_IF_ERROR(reader.Add(chunk));
  return reader.Finish();
}

}  // namespace tdserve
