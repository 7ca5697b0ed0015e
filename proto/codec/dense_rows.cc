#include "proto/codec/dense_rows.h"

#include <algorithm>

#include "core/base/check.h"
#include "core/base/errors.h"
#include "core/base/prefetch.h"
#include "proto/codec/value_stream.h"

namespace tdserve {
namespace {

bool IsDenseWithRows(const v1::Entry& entry) {
  return (entry.kind() == v1::KIND_TENSORDICT || entry.kind() == v1::KIND_TENSOR) &&
         !entry.shape().empty() && entry.varying_sizes().empty() && !entry.has_same_data_as();
}

absl::Status CheckDecodes(v1::ValueChunk chunk, std::string_view payload) {
  ValueReader reader(c10::kCPU);
  TD_RETURN_IF_ERROR(CatchErrors([&] { return reader.Add(chunk); }));
  TD_RETURN_IF_ERROR(reader.AddPayload(payload));
  return reader.Finish().status();
}

}  // namespace

std::optional<DenseRows> DenseRows::Of(v1::ValueChunk chunk, std::string_view payload) {
  if (!chunk.payload().empty() || !std::ranges::all_of(chunk.entries(), IsDenseWithRows) ||
      !CheckDecodes(chunk, payload).ok() || chunk.entries(0).kind() != v1::KIND_TENSORDICT)
    return std::nullopt;
  DenseRows rows;
  rows.row_count_ = chunk.entries(0).shape(0);
  rows.payload_bytes_ = std::ssize(payload);
  // With a byte for each row, no sum of rows can overflow.
  if (rows.row_count_ == 0 || rows.row_count_ > rows.payload_bytes_) return std::nullopt;
  for (v1::Entry& entry : *chunk.mutable_entries()) {
    rows.extents_.push_back({entry.data().offset(), entry.data().length()});
    entry.clear_data();
    entry.set_shape(0, 0);
  }
  chunk.clear_payload_bytes();
  rows.outline_ = chunk.SerializeAsString();
  return rows;
}

absl::StatusOr<Value> DenseRows::Join(absl::Span<const Part> parts, c10::Device device) {
  const DenseRows& first = *parts.front().rows;
  int64_t row_count = 0;
  for (const Part& part : parts) {
    TD_DCHECK(part.rows->IsLike(first) && std::ssize(part.payload) == part.rows->payload_bytes_);
    row_count += part.rows->row_count_;
  }
  v1::ValueChunk chunk;
  if (!chunk.ParseFromString(first.outline_)) return Malformed("the entries are not valid");
  std::vector<v1::Entry> entries(chunk.entries().begin(), chunk.entries().end());
  for (size_t index = 0; index < entries.size(); ++index) {
    entries[index].set_shape(0, row_count);
    const int64_t row_bytes = first.extents_[index].length / first.row_count_;
    entries[index].mutable_data()->set_length(row_bytes * row_count);
  }
  TD_ASSIGN_OR_RETURN(const Assembler assembler, Assembler::Create(std::move(entries)));
  std::vector<at::Tensor> columns;
  for (const BufferInfo& buffer : assembler.buffers()) {
    TD_ASSIGN_OR_RETURN(columns.emplace_back(), Allocate({buffer.bytes}, at::kByte, device));
  }
  return CatchErrors([&] {
    Uploader uploader;
    for (size_t i = 0; i < columns.size(); ++i)
      CopyEntry(parts, assembler.buffers()[i].entry, columns[i].storage(), uploader);
    uploader.Finish();
    return assembler.Assemble(columns, device);
  });
}

void DenseRows::CopyEntry(absl::Span<const Part> parts, int entry, const c10::Storage& column,
                          Uploader& uploader) {
  if (column.nbytes() == 0) return;
  const auto bytes_of = [entry](const Part& part) {
    const Extent& extent = part.rows->extents_[entry];
    return part.payload.substr(extent.offset, extent.length);
  };
  int64_t offset = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i + kPrefetchDistance < parts.size()) Prefetch(bytes_of(parts[i + kPrefetchDistance]));
    const std::string_view bytes = bytes_of(parts[i]);
    uploader.Write(column, offset, bytes);
    offset += std::ssize(bytes);
  }
}

}  // namespace tdserve
