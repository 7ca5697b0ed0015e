#include "proto/lane/lane.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>
#include <sys/syscall.h>

#include "core/base/errors.h"
#include "core/base/text.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

// Up to here a copy through a buffer costs less than a system call, or the return of a slot.
constexpr size_t kBufferBytes = size_t{64} << 10;
// Small, so that a pipeline's client decodes the first replies while the server makes the next.
constexpr size_t kMaxHeldReplyBytes = 1024;
constexpr size_t kMaxHelloBytes = 256;
constexpr size_t kMaxStatusBytes = 2000;

// conda's headers are of a glibc that lacks these.
constexpr unsigned kMemfdFlags = 0x1U | 0x2U;  // MFD_CLOEXEC and MFD_ALLOW_SEALING.
constexpr int kAddSeals = 1033;
constexpr int kSealSize = 0x1 | 0x2 | 0x4;  // F_SEAL_SEAL, F_SEAL_SHRINK and F_SEAL_GROW.

template <typename Value>
void SetOption(const Descriptor& socket, int level, int name, const Value& value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));  // A Unix socket lacks TCP's.
}

absl::Status Broken(std::string_view what) {
  return absl::UnavailableError(absl::StrCat("the lane is broken: ", what));
}

bool ShouldTryAgain() { return errno == EAGAIN || errno == EINTR; }

// Room for one descriptor beside a message.
struct Envelope {
  explicit Envelope(absl::Span<char> bytes) : data{bytes.data(), bytes.size()} {
    header = {.msg_iov = &data,
              .msg_iovlen = 1,
              .msg_control = control.data(),
              .msg_controllen = control.size()};
  }

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

absl::StatusOr<Descriptor> SharedSlots::Create() {
  Descriptor file(static_cast<int>(syscall(SYS_memfd_create, "tdserve lane", kMemfdFlags)));
  if (file && ftruncate(file.get(), kBytes) == 0 && fcntl(file.get(), kAddSeals, kSealSize) == 0)
    return file;
  return SocketError("making shared memory");
}

absl::StatusOr<std::unique_ptr<SharedSlots>> SharedSlots::Map(const Descriptor& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || status.st_size != kBytes)
    return Broken("its memory has another size");
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return SocketError("mapping shared memory");
  return std::unique_ptr<SharedSlots>(new SharedSlots(static_cast<char*>(memory)));
}

SharedSlots::~SharedSlots() { munmap(memory_, kBytes); }

Lane::Lane(Descriptor socket, absl::Duration tick)
    : socket_(std::move(socket)), tick_(tick), last_tick_(absl::Now()), input_(kBufferBytes) {
  SetOption(socket_, SOL_SOCKET, SO_RCVTIMEO, absl::ToTimeval(tick));
  SetOption(socket_, SOL_SOCKET, SO_SNDTIMEO, absl::ToTimeval(tick));
  SetOption(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  // A host that has gone is noticed about as soon as gRPC would.
  SetOption(socket_, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(socket_, IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveMs / 1000);
  SetOption(socket_, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  SetOption(socket_, IPPROTO_TCP, TCP_KEEPCNT, kKeepaliveMs / 2000);
}

void Lane::set_on_tick(OnTick on_tick) {
  on_tick_ = std::move(on_tick);
  last_tick_ = absl::Now();
  moved_bytes_ = 0;
}

absl::Status Lane::Tick(int64_t moved_bytes) {
  moved_bytes_ += moved_bytes;
  const absl::Time now = absl::Now();
  // The socket's own timeout may come a little early by this clock.
  if (!on_tick_ || (now - last_tick_ < tick_ / 2 && now >= last_tick_)) return absl::OkStatus();
  last_tick_ = now;
  return on_tick_(std::exchange(moved_bytes_, 0));
}

bool Lane::HasHungUp() const {
  pollfd asked{.fd = socket_.get(), .events = POLLRDHUP};
  return poll(&asked, 1, 0) > 0;
}

void Lane::HangUp() const { shutdown(socket_.get(), SHUT_RDWR); }

absl::Status Lane::SendHello(std::string_view word, const Descriptor& file) {
  AddFrame(Kind::kHello, word, 0);
  if (!file) return Flush();
  TD_ASSIGN_OR_RETURN(slots_, SharedSlots::Map(file));
  Envelope envelope(absl::MakeSpan(output_));
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int number = file.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
  if (sendmsg(socket_.get(), &envelope.header, MSG_NOSIGNAL) != std::ssize(output_))
    return SocketError("passing shared memory");
  output_.clear();
  return absl::OkStatus();
}

absl::StatusOr<std::string> Lane::ReceiveHello(bool takes_memory) {
  Descriptor file;
  while (takes_memory && filled_ == 0) {
    Envelope envelope(absl::MakeSpan(input_));
    const ssize_t count = recvmsg(socket_.get(), &envelope.header, MSG_CMSG_CLOEXEC);
    if (count == 0) return Broken("the other end has closed it");
    if (count < 0 && !ShouldTryAgain()) return SocketError("opening a lane");
    if (const cmsghdr* rights = count > 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
      file = Descriptor(number);
    }
    filled_ = std::max<ssize_t>(count, 0);
    TD_RETURN_IF_ERROR(Tick(0));
  }
  TD_ASSIGN_OR_RETURN(const Head head, PeekHead());
  if (head.kind != Kind::kHello || head.message_bytes > kMaxHelloBytes || head.payload_bytes > 0)
    return Broken("it does not start with a greeting");
  TD_ASSIGN_OR_RETURN(const Frame frame, Receive());
  if (file) {
    TD_ASSIGN_OR_RETURN(slots_, SharedSlots::Map(file));
  }
  return std::string(frame.message);
}

void Lane::AddFrame(Kind kind, std::string_view message, uint64_t payload_bytes, int slot) {
  const Head head{kind, static_cast<uint8_t>(slot + 1), 0, static_cast<uint32_t>(message.size()),
                  payload_bytes};
  output_.append(reinterpret_cast<const char*>(&head), sizeof(head)).append(message);
}

absl::Status Lane::Send(Kind kind, std::string_view message, const absl::Cord& payload) {
  return payload.size() > kBufferBytes && slots_ != nullptr
             ? SendThroughSlots(kind, message, payload)
             : SendThroughSocket(kind, message, payload);
}

absl::Status Lane::SendThroughSocket(Kind kind, std::string_view message,
                                     const absl::Cord& payload) {
  AddFrame(kind, message, payload.size());
  if (payload.size() <= kBufferBytes) {
    absl::AppendCordToString(payload, &output_);
    return output_.size() > kBufferBytes ? Flush() : absl::OkStatus();
  }
  std::vector<std::string_view> parts = {output_};
  parts.insert(parts.end(), payload.chunk_begin(), payload.chunk_end());
  TD_RETURN_IF_ERROR(Write(std::move(parts)));
  output_.clear();
  return absl::OkStatus();
}

absl::Status Lane::SendThroughSlots(Kind kind, std::string_view message,
                                    const absl::Cord& payload) {
  for (size_t sent = 0; sent < payload.size();) {
    while (slots_in_use_ == SharedSlots::kCount) {
      TD_ASSIGN_OR_RETURN(const bool was_freed, TakeFreed());
      // A pipeline's next call, or an early reply, hides the slots' return until it has been read.
      if (!was_freed)
        return SendThroughSocket(kind, message, payload.Subcord(sent, payload.size() - sent));
    }
    const absl::Cord part = payload.Subcord(sent, SharedSlots::kBytesEach);
    char* next = (*slots_)[next_slot_];
    for (const std::string_view bytes : part.Chunks()) next = std::ranges::copy(bytes, next).out;
    sent += part.size();
    AddFrame(sent == payload.size() ? kind : Kind::kMessage, std::exchange(message, {}),
             part.size(), next_slot_);
    next_slot_ = (next_slot_ + 1) % SharedSlots::kCount;
    ++slots_in_use_;
    moved_bytes_ += static_cast<int64_t>(part.size());
    TD_RETURN_IF_ERROR(Flush());
  }
  return absl::OkStatus();
}

absl::Status Lane::Flush() {
  if (output_.empty()) return absl::OkStatus();
  TD_RETURN_IF_ERROR(Write({output_}));
  if (output_.capacity() > 4 * kBufferBytes) std::string().swap(output_);
  output_.clear();
  return absl::OkStatus();
}

void Lane::EndCallWithoutWaiting(std::string_view reply) {
  AddFrame(Kind::kMessage, reply, 0);
  AddFrame(Kind::kEnd, EncodeStatus(absl::OkStatus()), 0);
  const ssize_t count =
      send(socket_.get(), output_.data(), output_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  output_.erase(0, std::max<ssize_t>(count, 0));
}

absl::Status Lane::FlushUnlessCallFollows() {
  const bool follows = payload_left_ == 0 && buffered().size() >= sizeof(Head) &&
                       static_cast<Kind>(buffered().front()) == Kind::kCall;
  return follows && output_.size() < kMaxHeldReplyBytes ? absl::OkStatus() : Flush();
}

absl::Status Lane::Write(std::vector<std::string_view> parts) {
  std::vector<iovec> vectors;
  for (auto next = parts.begin(); next != parts.end();) {
    vectors.clear();
    for (auto part = next; part != parts.end() && vectors.size() < IOV_MAX; ++part)
      vectors.push_back({const_cast<char*>(part->data()), part->size()});
    const msghdr header{.msg_iov = vectors.data(), .msg_iovlen = vectors.size()};
    const ssize_t count = sendmsg(socket_.get(), &header, MSG_NOSIGNAL);
    if (count < 0 && !ShouldTryAgain()) return SocketError("writing to a lane");
    size_t left = std::max<ssize_t>(count, 0);
    TD_RETURN_IF_ERROR(Tick(static_cast<int64_t>(left)));
    for (; next != parts.end() && left >= next->size(); ++next) left -= next->size();
    if (left > 0) next->remove_prefix(left);
  }
  return absl::OkStatus();
}

// Gives 0 only with MSG_DONTWAIT.
absl::StatusOr<size_t> Lane::ReadSome(absl::Span<char> room, int flags) {
  while (true) {
    const ssize_t count = recv(socket_.get(), room.data(), room.size(), flags);
    if (count == 0) return Broken("the other end has closed it");
    if (count < 0 && !ShouldTryAgain()) return SocketError("reading from a lane");
    const absl::Status going_on = Tick(std::max<ssize_t>(count, 0));
    if (!going_on.ok() && count > 0) HangUp();  // Those bytes are lost, so no more can be read.
    TD_RETURN_IF_ERROR(going_on);
    if (count > 0 || flags == MSG_DONTWAIT) return std::max<ssize_t>(count, 0);
  }
}

// Until `bytes` are buffered. It reads ahead, up to `most` in all.
absl::Status Lane::Fill(size_t bytes, size_t most) {
  if (buffered().size() >= bytes) return absl::OkStatus();
  std::memmove(input_.data(), input_.data() + read_, filled_ - read_);
  filled_ -= std::exchange(read_, 0);
  while (filled_ < bytes) {
    TD_ASSIGN_OR_RETURN(const size_t count, ReadSome({input_.data() + filled_, most - filled_}));
    filled_ += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<Lane::Head> Lane::PeekHead() {
  // Another long payload is likely, and reading ahead into it would cost a copy.
  TD_RETURN_IF_ERROR(Fill(sizeof(Head), had_long_payload_ ? sizeof(Head) : kBufferBytes));
  Head head{.kind = Kind::kHello};
  std::memcpy(&head, buffered().data(), sizeof(head));
  return head;
}

absl::StatusOr<bool> Lane::TakeFreed() {
  TD_ASSIGN_OR_RETURN(const Head head, PeekHead());
  if (head.kind != Kind::kFreed) return false;
  if (slots_in_use_ == 0) return Broken("a slot came back that was not in use");
  --slots_in_use_;
  read_ += sizeof(head);
  return true;
}

absl::StatusOr<bool> Lane::HasFrame() {
  while (true) {
    if (buffered().empty()) {
      read_ = 0;
      TD_ASSIGN_OR_RETURN(filled_, ReadSome(absl::MakeSpan(input_), MSG_DONTWAIT));
      if (filled_ == 0) return false;
    }
    TD_ASSIGN_OR_RETURN(const bool was_freed, TakeFreed());
    if (!was_freed) return true;
  }
}

absl::Status Lane::EndFrame() {
  while (payload_left_ > 0) TD_RETURN_IF_ERROR(ReadPayload().status());
  if (std::exchange(in_slot_, nullptr) == nullptr) return absl::OkStatus();
  AddFrame(Kind::kFreed, {}, 0);
  // A stopping server may have sent all, and gone. If it has not sent all, reading will fail.
  const absl::Status sent = Flush();
  output_.clear();
  return absl::IsUnavailable(sent) && HasHungUp() ? absl::OkStatus() : sent;
}

absl::StatusOr<Lane::Frame> Lane::Receive() {
  TD_RETURN_IF_ERROR(EndFrame());
  for (bool was_freed = true; was_freed;) {
    TD_ASSIGN_OR_RETURN(was_freed, TakeFreed());
  }
  TD_ASSIGN_OR_RETURN(const Head head, PeekHead());
  read_ += sizeof(head);
  const uint64_t most = head.slot > 0 ? SharedSlots::kBytesEach : INT64_MAX;
  if (head.message_bytes > kMaxRequestBytes || head.payload_bytes > most ||
      head.slot > (slots_ != nullptr ? SharedSlots::kCount : 0))
    return Broken("a frame is out of bounds");
  if (message_.capacity() > kBufferBytes) std::string().swap(message_);
  // It grows as the bytes come, so that a length alone costs nothing.
  for (message_.clear(); message_.size() < head.message_bytes;) {
    TD_RETURN_IF_ERROR(Fill(1, kBufferBytes));
    const std::string_view part = buffered().substr(0, head.message_bytes - message_.size());
    message_ += part;
    read_ += part.size();
  }
  payload_left_ = static_cast<int64_t>(head.payload_bytes);
  if (head.slot > 0) in_slot_ = (*slots_)[head.slot - 1];
  had_long_payload_ = head.slot == 0 && head.payload_bytes > kBufferBytes;
  return Frame{head.kind, message_};
}

absl::StatusOr<std::string_view> Lane::ReadPayload(absl::Span<char> room) {
  std::string_view part;
  room = room.subspan(0, payload_left_);
  if (in_slot_ != nullptr) {
    part = {in_slot_, static_cast<size_t>(payload_left_)};
    moved_bytes_ += payload_left_;
  } else if (buffered().empty() && room.size() >= kBufferBytes / 2) {
    TD_ASSIGN_OR_RETURN(const size_t count, ReadSome(room, MSG_WAITALL));
    part = {room.data(), count};
  } else {
    TD_RETURN_IF_ERROR(Fill(1, kBufferBytes));
    part = buffered().substr(0, payload_left_);
    read_ += part.size();
  }
  payload_left_ -= std::ssize(part);
  return part;
}

std::string EncodeStatus(const absl::Status& status) {
  if (status.ok()) return {};
  const std::optional<Reason> reason = ReasonOf(status);
  return absl::StrCat(static_cast<int>(status.code()), "\n", reason ? ReasonName(*reason) : "",
                      "\n", Abbreviate(status.message(), kMaxStatusBytes));
}

absl::Status DecodeStatus(std::string_view message) {
  if (message.empty()) return absl::OkStatus();
  const std::vector<std::string_view> lines = absl::StrSplit(message, absl::MaxSplits('\n', 2));
  int code = 0;
  if (lines.size() < 3 || !absl::SimpleAtoi(lines[0], &code) || code == 0)
    return Broken("a status is malformed");
  if (const std::optional<Reason> reason = ParseReason(lines[1]))
    return MakeError(*reason, lines[2]);
  return {static_cast<absl::StatusCode>(code), lines[2]};
}

}  // namespace tdserve
