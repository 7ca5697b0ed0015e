#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "proto/lane/socket.h"

namespace tdserve {

// Memory that both ends of a shared lane map: slots that the sender of a payload fills in turn. Its
// size is sealed, so neither end can make the other's accesses fail.
class SharedSlots {
 public:
  // Several, so that one end fills a slot while the other empties the last; and small, so that they
  // stay in the processor's cache.
  static constexpr int kCount = 4;
  static constexpr size_t kBytesEach = size_t{1} << 20;
  static constexpr size_t kBytes = kCount * kBytesEach;

  static absl::StatusOr<Descriptor> Create();
  static absl::StatusOr<std::unique_ptr<SharedSlots>> Map(const Descriptor& file);

  ~SharedSlots();
  SharedSlots(const SharedSlots&) = delete;
  SharedSlots& operator=(const SharedSlots&) = delete;

  char* operator[](int slot) const { return memory_ + (slot * kBytesEach); }

 private:
  explicit SharedSlots(char* memory) : memory_(memory) {}

  char* memory_;
};

// One end of a socket that carries one call at a time, as frames. docs/transports.md has the
// format.
//
// A frame is a small message and a payload. The payload follows on the socket or, if the ends share
// memory and it is large, lies in a slot, which the receiver hands back when it has read it. Only
// this class knows which. Nothing that arrives is trusted.
//
// After any failure it must be dropped. It is for one thread, but for HasHungUp and HangUp.
class Lane {
 public:
  enum class Kind : uint8_t {
    kHello = 1,    // The ticket, or the countersign.
    kCall,         // The method's name, and the headers for retries.
    kMessage,      // Of a request or a response. One with only a payload continues the last's.
    kLastMessage,  // Of a request.
    kEnd,          // The status.
    kAlive,        // The call is waiting.
    kFreed,        // The oldest slot that is in use has been read.
  };
  struct Frame {
    Kind kind;
    std::string_view message;  // Good until the next call of Receive.
  };
  // Called about every `tick` while the lane is in use, with the bytes moved since the last time.
  // Its failure becomes that of the call under way.
  using OnTick = std::function<absl::Status(int64_t moved_bytes)>;

  Lane(Descriptor socket, absl::Duration tick);

  void set_on_tick(OnTick on_tick);

  // The first frame each way. With `file`, the ends share that memory from then on.
  absl::Status SendHello(std::string_view word, const Descriptor& file = {});
  // Gives the word, and maps the memory if the other end has sent some and `takes_memory`.
  absl::StatusOr<std::string> ReceiveHello(bool takes_memory);

  // Small frames wait for Flush.
  absl::Status Send(Kind kind, std::string_view message, const absl::Cord& payload = {});
  absl::Status Flush();
  bool has_output() const { return !output_.empty(); }
  // Sends a reply of one message and its successful end. What the socket has no room for, or fails
  // on, is left for Flush.
  void EndCallWithoutWaiting(std::string_view reply);
  // Lets the replies to a pipeline's calls share their writes.
  absl::Status FlushUnlessCallFollows();

  // Skips what is left of the last frame's payload.
  absl::StatusOr<Frame> Receive();
  int64_t payload_left() const { return payload_left_; }
  // The next part of the payload, which is good until the next call. It is read into `room` if that
  // is large and saves a copy.
  absl::StatusOr<std::string_view> ReadPayload(absl::Span<char> room = {});

  // Whether a frame has come that Receive would give. It does not wait.
  absl::StatusOr<bool> HasFrame();

  bool HasHungUp() const;
  void HangUp() const;
  const Descriptor& socket() const { return socket_; }

 private:
  // As on the wire, little-endian.
  struct Head {
    Kind kind;
    uint8_t slot;  // From 1; 0 if the payload follows on the socket.
    uint16_t unused;
    uint32_t message_bytes;
    uint64_t payload_bytes;
  };
  static_assert(sizeof(Head) == 16);

  void AddFrame(Kind kind, std::string_view message, uint64_t payload_bytes, int slot = -1);
  absl::Status SendThroughSocket(Kind kind, std::string_view message, const absl::Cord& payload);
  absl::Status SendThroughSlots(Kind kind, std::string_view message, const absl::Cord& payload);
  absl::Status Write(std::vector<std::string_view> parts);

  std::string_view buffered() const { return {input_.data() + read_, filled_ - read_}; }
  absl::StatusOr<size_t> ReadSome(absl::Span<char> room, int flags = 0);
  absl::Status Fill(size_t bytes, size_t most);
  absl::StatusOr<Head> PeekHead();
  // Whether the next frame was a slot's return, which it has then taken.
  absl::StatusOr<bool> TakeFreed();
  absl::Status EndFrame();
  absl::Status Tick(int64_t moved_bytes);

  Descriptor socket_;
  const absl::Duration tick_;
  OnTick on_tick_;
  absl::Time last_tick_;
  int64_t moved_bytes_ = 0;

  std::unique_ptr<SharedSlots> slots_;
  int next_slot_ = 0;
  int slots_in_use_ = 0;  // Of those that this end has filled.

  std::string output_;
  std::vector<char> input_;
  size_t read_ = 0;  // What is buffered lies between these two.
  size_t filled_ = 0;
  std::string message_;
  int64_t payload_left_ = 0;
  const char* in_slot_ = nullptr;  // The present frame's payload, if it lies in a slot.
  bool had_long_payload_ = false;
};

// The message of a kEnd frame: empty for success, and otherwise the code, the reason and the text,
// each on a line.
std::string EncodeStatus(const absl::Status& status);
absl::Status DecodeStatus(std::string_view message);

}  // namespace tdserve
