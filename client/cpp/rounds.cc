#include "client/cpp/rounds.h"

#include <absl/strings/numbers.h>

#include "core/base/check.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

// A round is sent whole before a reply is read. So it must fit the sockets' buffers, or both ends
// could wait to write.
constexpr size_t kMaxRoundBytes = size_t{32} << 10;
constexpr size_t kReadFramingBytes = 48;
constexpr size_t kWriteFramingBytes = 160;

// A write waits for the replies to earlier reads of its name, whose retries would see it.
size_t SizeOfFirstRound(absl::Span<SmallCall* const> calls) {
  absl::flat_hash_set<std::string_view> read_names;
  size_t bytes = 0;
  for (size_t count = 0; count < calls.size(); ++count) {
    const SmallCall& call = *calls[count];
    const bool writes = call.writes();
    bytes += call.message.size() + (writes ? kWriteFramingBytes : kReadFramingBytes);
    if (count > 0 &&
        (bytes > kMaxRoundBytes || (writes && read_names.contains(call.subject.name()))))
      return count;
    if (!writes) read_names.insert(call.subject.name());
  }
  return calls.size();
}

class Round {
 public:
  Round(Connection& connection, absl::Span<SmallCall* const> calls, const CallOptions& options)
      : connection_(connection), calls_(calls), options_(options) {}

  // Makes the calls that have no status yet.
  absl::Status Attempt(const RequestId& id) {
    is_retry_ = std::exchange(last_instance_id_, id.instance_id) == id.instance_id;
    TD_ASSIGN_OR_RETURN(const auto on_lane, ClientLaneCall::StartMany(connection_, options_));
    for (size_t i = 0; i < calls_.size(); ++i) {
      SmallCall& call = *calls_[i];
      if (call.status) continue;
      const RequestId own = call.writes() ? IdAt(i, id) : RequestId();
      TD_RETURN_IF_ERROR(on_lane != nullptr
                             ? on_lane->AddCall(call.method, own, call.message)
                             : Settle(call, call.MakeAlone(connection_, options_, own)));
    }
    if (on_lane == nullptr) return absl::OkStatus();
    TD_RETURN_IF_ERROR(on_lane->SendCalls());
    for (SmallCall* call : calls_) {
      if (call->status) continue;
      TD_RETURN_IF_ERROR(Settle(*call, call->ReadReply(*on_lane)));
      // The later calls may have applied, so they are retried for their replies.
      if (!on_lane->NextCall())
        return absl::UnavailableError("an earlier reply could not be read to its end");
    }
    return absl::OkStatus();
  }

 private:
  // A write's own id, from that of its round. The numbers rise through the round, so the server
  // refuses a retry that would apply a write after a later one. They belong to a caller of their
  // own, since they outrun those of single calls.
  static RequestId IdAt(size_t position, const RequestId& id) {
    const std::string_view caller = id.caller;
    const size_t colon = caller.rfind(':');
    uint64_t number = 0;
    const bool has_number = absl::SimpleAtoi(caller.substr(colon + 1), &number);
    TD_DCHECK(has_number && position < kNumbersPerRound) << "each write has a number of its own";
    return {.id = absl::StrCat(id.id, ".", position),
            .instance_id = id.instance_id,
            .caller = absl::StrCat(caller.substr(0, colon),
                                   "+:", (number * kNumbersPerRound) + position)};
  }

  // Ends the call, unless `status` is a reason to retry or to give up the rest.
  absl::Status Settle(SmallCall& call, const absl::Status& status) const {
    // Unless this is a retry, the server had restarted before the round began.
    const bool is_stale = ReasonOf(status) == Reason::kUnknownOutcome && !is_retry_;
    if (is_stale || absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
        absl::IsCancelled(status))
      return status;
    call.End(status);
    return absl::OkStatus();
  }

  Connection& connection_;
  const absl::Span<SmallCall* const> calls_;
  const CallOptions& options_;
  std::string last_instance_id_;
  bool is_retry_ = false;
};

}  // namespace

void SendInRounds(Connection& connection, absl::Span<SmallCall* const> calls,
                  const CallOptions& options) {
  absl::Status status;
  for (auto left = calls; !left.empty() && status.ok();) {
    const auto some = left.first(SizeOfFirstRound(left));
    left.remove_prefix(some.size());
    Round round(connection, some, options);
    const Effect effect =
        std::ranges::any_of(some, &SmallCall::writes) ? Effect::kWrites : Effect::kReads;
    status =
        Retry(connection, options, effect, [&](const RequestId& id) { return round.Attempt(id); });
  }
  for (SmallCall* call : calls) {
    if (!call->status) call->End(status);
  }
}

}  // namespace tdserve
