// The frames of a lane. What arrives is the other end's to choose.

#include <sys/socket.h>

#include <array>
#include <random>
#include <utility>

#include "core/base/errors.h"
#include "proto/lane/lane.h"
#include "tests/fuzz/targets.h"

namespace tdserve::fuzz {
namespace {

constexpr size_t kMaxInputBytes = 100'000;  // It must fit the socket's buffer.

std::pair<Descriptor, Descriptor> SocketPair() {
  std::array<int, 2> ends{};
  Require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "socketpair");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

// Reads frames until the lane fails, as it must once the input has ended.
absl::Status ReadAll(Lane& lane, size_t most_bytes, bool reads_payloads) {
  std::string room(size_t{64} << 10, '\0');
  for (size_t total = 0;;) {
    TD_ASSIGN_OR_RETURN(const Lane::Frame frame, lane.Receive());
    total += frame.message.size();
    Require(total <= most_bytes, "more came out than went in");
    if (frame.kind == Lane::Kind::kEnd)
      Require(DecodeStatus(frame.message).ok() == frame.message.empty(),
              "a failure became a success");
    while (reads_payloads && lane.payload_left() > 0) {
      TD_ASSIGN_OR_RETURN(const std::string_view part, lane.ReadPayload(absl::MakeSpan(room)));
      Require(!part.empty() && lane.payload_left() >= 0, "a payload was overrun");
      Require(std::string(part).size() <= SharedSlots::kBytesEach, "a part is longer than a slot");
    }
  }
}

}  // namespace

// The first byte says whether the ends share memory, and whether payloads are read or skipped.
void Frames(std::string_view input) {
  if (input.empty() || input.size() > kMaxInputBytes) return;
  auto [ours, theirs] = SocketPair();
  Lane lane(std::move(ours), absl::Milliseconds(1));
  // Nobody reads what it sends.
  lane.set_on_tick([](int64_t moved_bytes) {
    return moved_bytes > 0 ? absl::OkStatus() : absl::UnavailableError("stalled");
  });
  if ((input[0] & 1) != 0) lane.SendHello("", SharedSlots::Create().value()).IgnoreError();
  send(theirs.get(), input.data() + 1, input.size() - 1, 0);
  shutdown(theirs.get(), SHUT_WR);
  if (!lane.ReceiveHello(/*takes_memory=*/false).ok()) return;
  Require(absl::IsUnavailable(ReadAll(lane, input.size(), (input[0] & 2) != 0)),
          "a broken lane is not called unavailable");
}

std::string FramesSeed(uint32_t seed) {
  std::mt19937 random(seed);
  auto [ours, theirs] = SocketPair();
  Lane lane(std::move(ours), absl::Seconds(1));
  const bool shares = (seed & 1) != 0;
  absl::Status status =
      lane.SendHello("ticket", shares ? SharedSlots::Create().value() : Descriptor());
  for (int i = 0; i < SharedSlots::kCount; ++i) {
    const auto kind = static_cast<Lane::Kind>(2 + (random() % 5));
    const size_t payload_bytes = shares && random() % 2 == 0 ? 100'000 : random() % 200;
    status.Update(lane.Send(kind, EncodeStatus(Malformed("frame ", i)),
                            absl::Cord(std::string(payload_bytes, 'x'))));
  }
  Require(status.ok() && lane.Flush().ok(), "writing a seed");
  lane.HangUp();
  std::string bytes(1, static_cast<char>(seed));
  std::array<char, 4096> part{};
  for (ssize_t count = 0; (count = recv(theirs.get(), part.data(), part.size(), 0)) > 0;)
    bytes.append(part.data(), count);
  return bytes;
}

}  // namespace tdserve::fuzz
