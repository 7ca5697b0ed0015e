#include <condition_variable>
#include <mutex>
#include <random>

#include "client/cpp/call.h"
#include "core/base/names.h"

namespace tdserve {
namespace {

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(10);
constexpr absl::Duration kSettledAfter = absl::Seconds(6);  // Longer than a failing connect.
constexpr absl::Duration kMaxBackoff = absl::Seconds(1);

// Between half of `backoff` and all of it, so that clients which failed together part.
void Sleep(absl::Duration backoff, const CallOptions& options) {
  thread_local std::minstd_rand random(std::random_device{}());
  const absl::Duration pause = std::min(backoff * std::uniform_real_distribution(0.5, 1.0)(random),
                                        options.deadline - absl::Now());
  if (Fiber* fiber = Fiber::Current()) return fiber->Sleep(pause, options.stop_token);
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, options.stop_token,
                                         absl::ToChronoMicroseconds(pause), [] { return false; });
}

absl::StatusOr<std::string> InstanceOf(Connection& connection, const CallOptions& options) {
  if (std::string known = connection.instance_id(); !known.empty()) return known;
  v1::GetStatusResponse status;
  TD_RETURN_IF_ERROR(AttemptUnary(connection, &Stub::PrepareAsyncGetStatus, v1::GetStatusRequest(),
                                  options, {}, status));
  connection.set_instance_id(status.instance_id());
  return status.instance_id();
}

// The id of one call. While it lives, no other call has its caller, so that the server can tell
// whether this one has applied.
class OwnRequestId {
 public:
  OwnRequestId(Connection& connection, Effect effect) : connection_(connection) {
    if (effect != Effect::kWrites && effect != Effect::kWaitsAndWrites) return;
    caller_ = connection.TakeCaller();
    id_ = {.id = RandomId(), .caller = absl::StrCat(caller_->name, ":", caller_->call_number)};
  }
  ~OwnRequestId() {
    if (caller_) connection_.ReturnCaller(*std::move(caller_));
  }
  OwnRequestId(const OwnRequestId&) = delete;
  OwnRequestId& operator=(const OwnRequestId&) = delete;

  const RequestId& id() const { return id_; }

 private:
  Connection& connection_;
  std::optional<Connection::Caller> caller_;
  RequestId id_;
};

absl::Status RetryAs(RequestId id, Connection& connection, const CallOptions& options,
                     Effect effect, absl::FunctionRef<absl::Status(const RequestId&)> attempt) {
  const bool waits = effect == Effect::kWaitsAndReads || effect == Effect::kWaitsAndWrites;
  const auto try_once = [&]() -> absl::Status {
    const bool is_first = id.instance_id.empty();
    if (is_first && !id.id.empty()) {
      TD_ASSIGN_OR_RETURN(id.instance_id, InstanceOf(connection, options));
    }
    absl::Status status = attempt(id);
    const bool restarted = ReasonOf(status) == Reason::kUnknownOutcome;
    if (restarted || absl::IsUnavailable(status)) connection.set_instance_id("");
    if (!restarted || !is_first) return status;
    // The server restarted before this call began, so no attempt of it can have been applied.
    TD_ASSIGN_OR_RETURN(id.instance_id, InstanceOf(connection, options));
    return attempt(id);
  };

  absl::Time give_up = absl::InfiniteFuture();
  for (absl::Duration backoff = kFirstBackoff;; backoff = std::min(backoff * 2, kMaxBackoff)) {
    const absl::Time start = absl::Now();
    absl::Status status = try_once();
    const absl::Time now = absl::Now();
    // A wait that had settled in meets a new outage, not the old one.
    const bool new_outage = waits && now - start > kSettledAfter;
    if (give_up == absl::InfiniteFuture() || new_outage) give_up = now + connection.retry_for();
    if (!absl::IsUnavailable(status) || now >= give_up) return status;
    Sleep(backoff, options);
    // This process may have been suspended, and the server may have forgotten the outcome since.
    if (absl::Now() > give_up + (2 * kMaxBackoff)) return status;
  }
}

}  // namespace

absl::Status Retry(Connection& connection, const CallOptions& options, Effect effect,
                   absl::FunctionRef<absl::Status(const RequestId&)> attempt) {
  const OwnRequestId own(connection, effect);
  return RetryAs(own.id(), connection, options, effect, attempt);
}

absl::Status RetryOrAbandon(Connection& connection, const CallOptions& options, Effect effect,
                            const google::protobuf::Descriptor& request_type,
                            google::protobuf::Message& response,
                            absl::FunctionRef<absl::Status(const RequestId&)> attempt) {
  // A blocking call that is stopped returns at once, which rules out a further round trip.
  if (Fiber::Current() == nullptr) return Retry(connection, options, effect, attempt);
  v1::AbandonRequest request;
  const OwnRequestId own(connection, effect);
  const absl::Status status =
      RetryAs(own.id(), connection, options, effect, [&](const RequestId& id) {
        request.set_request_id(id.id);
        request.set_instance_id(id.instance_id);
        request.set_caller(id.caller);
        return attempt(id);
      });
  if (!absl::IsCancelled(status) || !options.stop_token.stop_requested() ||
      request.request_id().empty())
    return status;

  const absl::StatusOr<v1::AbandonResponse> outcome = CallUnary(
      connection, &Stub::PrepareAsyncAbandon, request, {.deadline = absl::Now() + kTimeToAbandon});
  if (outcome.ok() && outcome->has_reply()) {
    return response.ParseFromString(outcome->reply()) ? absl::OkStatus()
                                                      : Malformed("the server kept no valid reply");
  }
  // All that a read can have left is a result, which expires.
  if (outcome.ok() || RulesOf(MethodOf(request_type)).needs() == v1::RIGHTS_READ) return status;
  return Error(Reason::kUnknownOutcome,
               "the call was cancelled, and may have been applied: ", outcome.status().message());
}

}  // namespace tdserve
