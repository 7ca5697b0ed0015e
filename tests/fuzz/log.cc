// A file of the write-ahead log, read and redone on an empty store.

#include <cstring>
#include <filesystem>
#include <fstream>

#include "core/base/file.h"
#include "proto/codec/value_stream.h"
#include "proto/files/checksum.h"
#include "server/durability/log_reader.h"
#include "server/handlers/redo.h"
#include "tests/fuzz/targets.h"

namespace tdserve::fuzz {
namespace {

constexpr uint64_t kFile = 2;  // As in the fixture.

// Calls `visit` with each stretch that its header says is a frame.
void ForEachFrame(std::string& log, absl::FunctionRef<void(int64_t, FrameHeader)> visit) {
  FrameHeader header;
  for (int64_t at = 0; at + int64_t{sizeof(header)} <= std::ssize(log);
       at += header.frame_bytes()) {
    std::memcpy(&header, &log[at], sizeof(header));
    if (header.frame_bytes() <= std::ssize(log) - at) visit(at, header);
  }
}

// Or no mutation would get past the checksums.
void Reseal(std::string& log) {
  ForEachFrame(log, [&](int64_t at, FrameHeader header) {
    const std::string_view frame = std::string_view(log).substr(at, header.frame_bytes());
    header.body_hash = HashOf(frame.substr(sizeof(header)));
    std::memcpy(&log[at], &header, sizeof(header));
    SealFrame({kFile, at}, absl::MakeSpan(log).subspan(at));
  });
}

// The fixture has none of the appends that are redone together.
std::string DenseAppends(uint32_t count) {
  std::string frames;
  for (uint32_t i = 0; i < count; ++i) {
    const int64_t rows = 1 + (i % 2);
    const TensorDict td =
        TensorDict::FromEntries({{"x", HostTensor(Shape(rows, i))}}, {rows}).value();
    v1::ValueChunk chunk = EncodeWhole(td).value();
    const absl::Cord payload = chunk.payload();
    chunk.clear_payload();
    v1::AppendRequest request;
    request.set_name("dense");
    v1::LogFrame message;
    message.set_value(chunk.SerializeAsString());
    message.mutable_write()->set_name(request.name());
    message.mutable_write()->set_method("Append");
    message.mutable_write()->set_request(request.SerializeAsString());
    std::string frame;
    EncodeFrame(message, payload, frame);
    frames += frame;
  }
  return frames;
}

}  // namespace

void LogFile(std::string_view input) {
  std::string bytes(input);
  Reseal(bytes);
  const std::filesystem::path folder = std::filesystem::temp_directory_path() / RandomId();
  std::filesystem::create_directory(folder);
  std::ofstream(folder / LogFileName(kFile)) << bytes;

  const SmallServer server;
  Store store({.clock = [] { return absl::FromUnixSeconds(1); }});
  const Quotas quotas;
  Log log(nullptr);
  Checkpointer checkpointer(store, log);
  const Monitor monitor(store, server.budget(), c10::kCPU, quotas, checkpointer);
  LaneTickets tickets;
  Outcomes outcomes(absl::Minutes(1), [&] { return store.Now(); });
  const Metrics metrics(monitor);
  const handlers::Context context{store,        server.budget(), c10::kCPU, monitor,
                                  checkpointer, tickets,         outcomes,  metrics};
  // It goes on after a write that is refused, so that the later ones are tried too.
  const auto apply = [&](const v1::LoggedWrite& write, const Value& value) {
    RequireExpected(handlers::Redo(context, write, value).status());
    return absl::OkStatus();
  };
  RequireExpected(ReadLog({.folder = folder, .first_file = kFile, .apply = apply}).status());
  Require(store.Count().results == 0, "a redone write leaves no result");
  std::filesystem::remove_all(folder);
}

// The fixture's first frame, some dense appends, and then its others from one on, which the seed
// picks.
std::string LogFileSeed(uint32_t seed) {
  std::string log =
      File::Read(absl::StrCat(TDSERVE_TESTS_DIR, "/server/format-3/", LogFileName(kFile))).value();
  std::vector<int64_t> starts;
  ForEachFrame(log, [&](int64_t at, FrameHeader) { starts.push_back(at); });
  return log.substr(0, starts[1]) + DenseAppends(seed % 5) +
         log.substr(starts[1 + (seed % (starts.size() - 1))]);
}

}  // namespace tdserve::fuzz
