#include "server/durability/log_reader.h"

#include <future>

#include <absl/container/node_hash_map.h>

#include "core/base/errors.h"
#include "core/base/text.h"
#include "proto/codec/value_stream.h"

namespace tdserve {
namespace {

class LogReader {
 public:
  explicit LogReader(const LogReading& reading)
      : reading_(reading), end_{.file = reading.first_file} {}

  absl::StatusOr<LogRead> Run() {
    std::vector<uint64_t> files = ListLogFiles(reading_.folder);
    std::erase_if(files, [&](uint64_t number) { return number < reading_.first_file; });
    absl::Status status;
    if (files.empty() || files[0] != reading_.first_file) status = Malformed("it is missing");
    for (size_t i = 0; status.ok() && i < files.size(); ++i) status = ReadFile(files[i]);
    if (status.ok()) return read_;
    // Each failure leaves `end_` at the first thing that was not applied.
    read_.has_stopped = end_ == reading_.stop_at;
    if (read_.has_stopped) return read_;
    return Malformed(Escape((reading_.folder / LogFileName(end_.file)).string()), ": at byte ",
                     end_.offset, ": ", status.message(), ". To keep the checkpoint and the ",
                     read_.write_count,
                     " writes before that place and lose all later ones, start with "
                     "--drop-log-from ",
                     end_.ToString());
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
          std::async(std::launch::async,
                     [&, end = batch.frames.back().end] { return frames.Read(end, next); });
      for (FrameReader::Batch::Frame& frame : batch.frames) {
        if (!frame.message) return Malformed("a frame has no message");
        if (offset == 0) TD_RETURN_IF_ERROR(BeginFile(number, *frame.message));
        if (end_ == reading_.stop_at) return absl::CancelledError();
        if (offset > 0) TD_RETURN_IF_ERROR(Add(*frame.message, batch.PayloadOf(frame)));
        read_.bytes += frame.end - offset;
        end_.offset = offset = frame.end;
      }
      TD_RETURN_IF_ERROR(read.get());
    }
    return offset < frames.size() ? DropTail(frames, {number, offset}) : absl::OkStatus();
  }

  absl::Status DropTail(FrameReader& frames, LogPlace place) {
    TD_ASSIGN_OR_RETURN(const bool is_followed, frames.HasFrameAfter(place.offset));
    if (is_followed && !read_.torn_at) end_ = place;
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
      if (number != end_.file + 1) return Malformed("the next file is missing");
      if (message.start().previous_file_bytes() != end_.offset)
        return Malformed("it is cut off, and had ", message.start().previous_file_bytes(),
                         " bytes");
    }
    end_ = {.file = number};
    if (message.start().format_version() == kLogFormatVersion) return absl::OkStatus();
    return Malformed("it has format version ", message.start().format_version(),
                     ", and this release reads version ", kLogFormatVersion);
  }

  absl::Status Add(v1::LogFrame& message, std::string_view payload) {
    const auto [found, is_new] = unfinished_.try_emplace(message.write_number());
    if (is_new != message.has_write()) return Malformed("a frame belongs to no write");
    Unfinished& own = found->second;
    if (is_new) own.write = std::move(*message.mutable_write());
    if (message.has_value()) {
      if (!own.value) own.value.emplace(own.write.on_host() ? c10::kCPU : reading_.device);
      TD_RETURN_IF_ERROR(CatchErrors([&] { return own.value->Add(*message.mutable_value()); }));
      if (!payload.empty()) TD_RETURN_IF_ERROR(own.value->AddPayload(payload));
      // Or the values of refused writes could hold all of the pinned buffers.
      if (message.has_more() && unfinished_.size() > 1) PauseAll();
    }
    if (message.has_more()) return absl::OkStatus();
    Value value;
    if (own.value) {
      TD_ASSIGN_OR_RETURN(value, own.value->Finish());
    }
    const v1::LoggedWrite write = std::move(own.write);
    unfinished_.erase(found);
    if (const absl::Status applied = reading_.apply(write, value); !applied.ok())
      return WithContext(applied, "cannot redo a write to " + Quote(write.name()));
    ++read_.write_count;
    return absl::OkStatus();
  }

  void PauseAll() {
    for (auto& [number, own] : unfinished_) {
      if (own.value) own.value->Pause();
    }
  }

  const LogReading& reading_;
  LogPlace end_;  // Of the frames that have been read.
  LogRead read_;
  absl::node_hash_map<uint64_t, Unfinished> unfinished_;  // By their numbers.
};

}  // namespace

absl::StatusOr<LogRead> ReadLog(const LogReading& reading) { return LogReader(reading).Run(); }

}  // namespace tdserve
