#include "server/durability/log_reader.h"

#include <future>

#include <absl/container/node_hash_map.h>

#include "core/base/errors.h"
#include "core/base/prefetch.h"
#include "core/base/text.h"
#include "proto/codec/value_stream.h"
#include "server/durability/held_appends.h"

namespace tdserve {
namespace {

class LogReader {
 public:
  explicit LogReader(const LogReading& reading)
      : reading_(reading), progress_{.end = {.file = reading.first_file}}, held_(reading) {}

  absl::StatusOr<LogRead> Run() {
    std::vector<uint64_t> files = ListLogFiles(reading_.folder);
    std::erase_if(files, [&](uint64_t number) { return number < reading_.first_file; });
    absl::Status status;
    if (files.empty() || files[0] != reading_.first_file) status = Malformed("it is missing");
    for (size_t i = 0; status.ok() && i < files.size(); ++i) status = ReadFile(files[i]);
    read_.write_count = progress_.write_count;
    if (status.ok()) return read_;
    // Each failure leaves `progress_.end` at the first thing that cannot be applied.
    read_.has_stopped = progress_.end == reading_.stop_at;
    if (read_.has_stopped) return read_;
    return Malformed(Escape((reading_.folder / LogFileName(progress_.end.file)).string()),
                     ": at byte ", progress_.end.offset, ": ", status.message(),
                     ". To keep the checkpoint and the ", read_.write_count,
                     " writes before that place and lose all later ones, start with "
                     "--drop-log-from ",
                     progress_.end.ToString());
  }

 private:
  struct Unfinished {
    v1::LoggedWrite write;
    std::optional<ValueReader> value;
  };

  absl::Status ReadFile(uint64_t number) {
    TD_ASSIGN_OR_RETURN(File file, File::OpenForReading(reading_.folder / LogFileName(number)));
    FrameReader frames(std::move(file), number);
    unfinished_.clear();  // No write spans two files, so those were refused.
    FrameReader::Batch batch;
    FrameReader::Batch next;
    int64_t offset = 0;
    TD_RETURN_IF_ERROR(frames.Read(offset, batch));
    for (; !batch.frames.empty(); std::swap(batch, next)) {
      // Another thread reads and checks the next frames while these are applied.
      std::future<absl::Status> read =
          std::async(std::launch::async, [&] { return frames.Read(batch.end, next); });
      const absl::Status added = AddBatch({number, offset}, batch);
      TD_RETURN_IF_ERROR(held_.Flush(progress_));
      TD_RETURN_IF_ERROR(added);
      TD_RETURN_IF_ERROR(read.get());
      offset = batch.end;
    }
    return offset < frames.size() ? DropTail(frames, {number, offset}) : absl::OkStatus();
  }

  absl::Status AddBatch(LogPlace place, const FrameReader::Batch& batch) {
    v1::LogFrame message;
    for (size_t i = 0; i < batch.frames.size(); ++i) {
      const FrameBytes& frame = batch.frames[i];
      if (i + kPrefetchDistance < batch.frames.size())
        Prefetch(batch.frames[i + kPrefetchDistance].message);
      if (!message.ParseFromString(frame.message)) return Malformed("a frame has no message");
      if (place.offset == 0) TD_RETURN_IF_ERROR(BeginFile(place.file, message));
      if (place == reading_.stop_at) return absl::CancelledError();
      if (place.offset > 0) TD_RETURN_IF_ERROR(Add(message, frame));
      read_.bytes += frame.size();
      place.offset += frame.size();
      progress_.end = place;
    }
    return absl::OkStatus();
  }

  absl::Status DropTail(FrameReader& frames, LogPlace place) {
    TD_ASSIGN_OR_RETURN(const bool is_followed, frames.HasFrameAfter(place.offset));
    if (is_followed && !read_.torn_at) progress_.end = place;
    if (is_followed) return Malformed("it is damaged");
    if (!read_.torn_at) read_.torn_at = place;
    read_.torn_bytes += frames.size() - place.offset;
    TD_ASSIGN_OR_RETURN(const bool is_unfinished, frames.EndsWithinFrameAt(place.offset));
    read_.is_tail_garbled |= !is_unfinished;
    return absl::OkStatus();
  }

  // A file gets its first frame only once the one before is durable, so that cannot be torn.
  absl::Status BeginFile(uint64_t number, const v1::LogFrame& message) {
    if (number != reading_.first_file) {
      if (read_.torn_at) return Malformed("it is damaged");
      if (number != progress_.end.file + 1) return Malformed("the next file is missing");
      if (message.start().previous_file_bytes() != progress_.end.offset)
        return Malformed("it is cut off, and had ", message.start().previous_file_bytes(),
                         " bytes");
    }
    progress_.end = {.file = number};
    if (message.start().format_version() == kLogFormatVersion) return absl::OkStatus();
    return Malformed("it has format version ", message.start().format_version(),
                     ", and this release reads version ", kLogFormatVersion);
  }

  absl::Status Add(const v1::LogFrame& message, const FrameBytes& frame) {
    if (unfinished_.contains(message.write_number()) == message.has_write())
      return Malformed("a frame belongs to no write");
    if (!held_.Hold(message, frame, progress_)) {
      Unfinished& own = unfinished_[message.write_number()];
      if (message.has_write()) own.write = message.write();
      if (message.has_value()) TD_RETURN_IF_ERROR(AddChunk(message, frame.payload, own));
      if (message.has_more()) return absl::OkStatus();
      TD_RETURN_IF_ERROR(Apply(own));
      unfinished_.erase(message.write_number());
    }
    ++progress_.write_count;
    return absl::OkStatus();
  }

  absl::Status AddChunk(const v1::LogFrame& message, std::string_view payload, Unfinished& own) {
    v1::ValueChunk chunk;
    if (!chunk.ParseFromString(message.value())) return Malformed("a value is not valid");
    if (!own.value) own.value.emplace(reading_.DeviceOf(own.write));
    TD_RETURN_IF_ERROR(CatchErrors([&] { return own.value->Add(chunk); }));
    if (!payload.empty()) TD_RETURN_IF_ERROR(own.value->AddPayload(payload));
    // Or the values of refused writes could hold all of the pinned buffers.
    if (message.has_more() && unfinished_.size() > 1) PauseAll();
    return absl::OkStatus();
  }

  absl::Status Apply(Unfinished& own) {
    TD_RETURN_IF_ERROR(held_.Flush(progress_));
    Value value;
    if (own.value) {
      TD_ASSIGN_OR_RETURN(value, own.value->Finish());
    }
    return reading_.apply(own.write, value);
  }

  void PauseAll() {
    for (auto& [number, own] : unfinished_) {
      if (own.value) own.value->Pause();
    }
  }

  const LogReading& reading_;
  LogProgress progress_;
  HeldAppends held_;
  LogRead read_;
  absl::node_hash_map<uint64_t, Unfinished> unfinished_;  // By their numbers.
};

}  // namespace

absl::StatusOr<LogRead> ReadLog(const LogReading& reading) { return LogReader(reading).Run(); }

}  // namespace tdserve
