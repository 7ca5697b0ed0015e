#include "server/lanes/lane_call.h"

#include <mutex>

#include <absl/strings/str_split.h>

#include "core/base/text.h"
#include "core/device/staging.h"
#include "proto/rpc/methods.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

// The SDKs drop a lane that they have not used for half as long, so the two never cross.
constexpr absl::Duration kMaxTimeUnused = absl::Minutes(2);
constexpr absl::Duration kLookForClientEvery = absl::Milliseconds(100);
constexpr int64_t kTrustClientNs = 200'000;
constexpr absl::Duration kAliveEvery = absl::Seconds(2);
constexpr size_t kMaxCallBytes = 512;

using Server = std::function<absl::Status(Session&)>;
using Servers = absl::flat_hash_map<std::string_view, Server>;

template <typename Request, typename Result>
void Bind(Servers& servers, Handler<Request, Result> handler) {
  const google::protobuf::MethodDescriptor& method = MethodOf(*Request::descriptor());
  if (RulesOf(method).needs_grpc()) return;
  servers[method.name()] = [handler](Session& session) {
    return LaneCall(session, *Request::descriptor()).Serve(handler);
  };
}

// These shapes are those of methods that need gRPC.
template <typename Request, typename Response>
void Bind(Servers& /*servers*/, Handler<Request, Awaited<Response>> /*handler*/) {}
template <typename Request, typename Response>
void Bind(Servers& /*servers*/, Handler<Request, Deferred<Response>> /*handler*/) {}

const Servers& ServersByMethod() {
  static const Servers* const all = [] {
    auto* servers = new Servers;
    std::apply([&](auto... each) { (Bind(*servers, each), ...); }, handlers::kAll);
    return servers;
  }();
  return *all;
}

}  // namespace

std::string_view Session::Header(const char* name) const {
  constexpr std::array<std::string_view, 3> kNames = {kRequestIdHeader, kInstanceHeader,
                                                      kCallerHeader};
  const size_t line = 1 + (std::ranges::find(kNames, name) - kNames.begin());
  return line <= kNames.size() && line < lines_.size() ? lines_[line] : std::string_view();
}

void Session::WatchForSilence() {
  lane_.set_on_tick([since = absl::Now()](int64_t moved_bytes) mutable {
    if (moved_bytes > 0) since = absl::Now();
    return absl::Now() - since < kMaxTimeUnused ? absl::OkStatus()
                                                : absl::UnavailableError("the lane went unused");
  });
}

void Session::Run(absl::FunctionRef<bool(bool)> on_busy) {
  while (on_busy(lane_.has_output())) {
    WatchForSilence();
    const absl::StatusOr<Lane::Frame> frame = lane_.Receive();
    if (!frame.ok() || frame->kind != Lane::Kind::kCall || frame->message.size() > kMaxCallBytes ||
        !on_busy(true))
      break;
    lines_ = absl::StrSplit(frame->message, '\n');
    has_more_messages_ = true;
    const absl::Status status = ServeCall();
    if (!EndCall(status).ok()) return;
    free_after_reply_.reset();
    // The client will try this call again, and its pipeline's later calls must not overtake it.
    if (absl::IsUnavailable(status) && lane_.HasFrame().value_or(true)) break;
  }
  lane_.Flush().IgnoreError();  // A pipeline's client still gets the replies that have been made.
}

bool Session::HasClientGone() const {
  // Asking the kernel at each step of a small call would be a good part of that call's cost.
  const int64_t now_ns = absl::GetCurrentTimeNanos();
  if (std::abs(now_ns - seen_client_at_ns_) < kTrustClientNs) return false;
  if (lane_.HasHungUp()) return true;
  seen_client_at_ns_ = now_ns;
  return false;
}

absl::Status Session::ServeCall() {
  const auto found = ServersByMethod().find(lines_[0]);
  if (found != ServersByMethod().end()) return found->second(*this);
  return absl::UnimplementedError(absl::StrCat("a lane does not carry ", Quote(lines_[0])));
}

absl::StatusOr<std::string_view> Session::ReceiveMessage() {
  const absl::StatusOr<Lane::Frame> frame = lane_.Receive();
  failure_.Update(frame.status());
  has_stalled_sending_ = absl::IsResourceExhausted(frame.status());
  if (frame.ok() && frame->kind != Lane::Kind::kMessage && frame->kind != Lane::Kind::kLastMessage)
    failure_.Update(Malformed("a request was cut off by a frame of another kind"));
  if (!failure_.ok()) {
    has_more_messages_ = false;
    return failure_;
  }
  has_more_messages_ = frame->kind == Lane::Kind::kMessage;
  return frame->message;
}

absl::Status Session::EndCall(const absl::Status& status) {
  if (!has_stalled_sending_) TD_RETURN_IF_ERROR(failure_);
  if (!std::exchange(has_sent_end_, false))
    TD_RETURN_IF_ERROR(lane_.Send(Lane::Kind::kEnd, EncodeStatus(status)));
  TD_RETURN_IF_ERROR(failure_.ok() ? lane_.FlushUnlessCallFollows() : lane_.Flush());
  TD_RETURN_IF_ERROR(failure_);
  // Closing with unread bytes would reset the connection, and could lose the status on its way.
  while (has_more_messages_) TD_RETURN_IF_ERROR(ReceiveMessage().status());
  return absl::OkStatus();
}

void LaneCall::ReplyEarly(std::string_view name, const google::protobuf::Message& response) {
  const std::unique_lock lock(sending_mu_, std::try_to_lock);
  if (!lock || !session_.failure_.ok() || MustAwaitSync()) return;
  Account(absl::OkStatus(), name, &response).IgnoreError();
  lane_.EndCallWithoutWaiting(response.SerializeAsString());
  session_.has_sent_end_ = true;
}

absl::Status LaneCall::InTurnHere(std::string_view name, Step step) {
  Pending pending;
  InTurn(name, [&] { pending.End(step()); });
  return Await(pending, [] {});
}

absl::Status LaneCall::OnWorker(Step step) {
  Pending pending;
  Post([&] { pending.End(step()); });
  return Await(pending, [] {});
}

absl::Status LaneCall::AwaitSync() {
  Pending pending;
  WhenDurable(absl::OkStatus(), [&](const absl::Status& status) { pending.End(status); });
  return Await(pending, [] {});
}

absl::Status LaneCall::Await(Pending& pending, absl::FunctionRef<void()> on_client_gone) {
  absl::Duration silent;
  bool has_spoken = false;
  while (!pending.has_ended.WaitForNotificationWithTimeout(kLookForClientEvery)) {
    const absl::MutexLock lock(sending_mu_);
    if (session_.has_sent_end_) continue;
    if (!session_.failure_.ok() || lane_.HasHungUp()) on_client_gone();
    silent += kLookForClientEvery;
    if (silent < kAliveEvery || !session_.failure_.ok()) continue;
    silent = {};
    // Only while it waits: a download may stall for as long as --idle-timeout allows.
    if (!std::exchange(has_spoken, true))
      GiveUpSendingAfter(lane_.socket(), absl::Milliseconds(kKeepaliveMs * 3 / 2));
    session_.failure_.Update(lane_.Send(Lane::Kind::kAlive, {}));
    session_.failure_.Update(lane_.Flush());
  }
  if (has_spoken) GiveUpSendingAfter(lane_.socket(), absl::ZeroDuration());
  return pending.status;
}

std::shared_ptr<void> LaneCall::WatchClient(std::function<void()> pause) {
  const absl::Duration timeout = runtime().limits.idle_timeout;
  Store& store = runtime().store;
  lane_.set_on_tick([&store, timeout, pause = std::move(pause),
                     since = store.Now()](int64_t moved_bytes) mutable -> absl::Status {
    const absl::Time now = store.Now();
    if (now == since) return absl::OkStatus();  // Slowness too is judged by the server's clock.
    if (moved_bytes > 0) since = now;
    if (now - since >= timeout)
      return Error(Reason::kLimitExceeded, "the client was idle for ",
                   absl::FormatDuration(timeout), " (--idle-timeout)");
    return CatchErrors([&] {
      if (moved_bytes < kChunkBytes) pause();
      return absl::OkStatus();
    });
  });
  return {nullptr, [this](void*) { session_.WatchForSilence(); }};
}

}  // namespace tdserve
