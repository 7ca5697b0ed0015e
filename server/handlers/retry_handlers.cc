// What a retry is checked for, and the call that gives one up.

#include <absl/strings/numbers.h>

#include "core/base/errors.h"
#include "proto/files/checksum.h"
#include "proto/rpc/transport.h"
#include "server/handlers/handlers.h"

namespace tdserve::handlers {

absl::StatusOr<Outcomes::Caller> ParseCaller(std::string_view header) {
  const size_t colon = header.rfind(':');
  uint64_t number = 0;
  if (header.size() > kMaxIdBytes || colon == std::string_view::npos ||
      !absl::SimpleAtoi(header.substr(colon + 1), &number)) {
    return Malformed(kCallerHeader, " must be NAME:NUMBER, in at most ", kMaxIdBytes,
                     " characters");
  }
  return Outcomes::Caller{.name_hash = HashOf(header.substr(0, colon)), .call_number = number};
}

absl::Status CheckKnowsWritesOf(const Context& context, std::string_view instance_id) {
  const Checkpointer& checkpointer = context.checkpointer;
  const bool is_known = checkpointer.journal() != nullptr
                            ? instance_id.starts_with(checkpointer.lineage())
                            : instance_id == context.instance_id;
  if (is_known || instance_id.empty()) return absl::OkStatus();
  return Error(Reason::kUnknownOutcome,
               "the server has restarted, so it cannot tell whether an earlier attempt of this "
               "call was applied");
}

absl::StatusOr<Deferred<v1::AbandonResponse>> Abandon(const Context& context,
                                                      const v1::AbandonRequest& request) {
  if (request.request_id().empty() || request.request_id().size() > kMaxIdBytes)
    return Malformed("the request id must have 1 to ", kMaxIdBytes, " characters");
  TD_ASSIGN_OR_RETURN(std::optional<std::string> reply,
                      context.outcomes.Abandon(request.request_id()));
  v1::AbandonResponse response;
  if (reply) {
    response.set_reply(*std::move(reply));
  } else {
    TD_RETURN_IF_ERROR(CheckKnowsWritesOf(context, request.instance_id()));
    if (!request.caller().empty()) {
      TD_ASSIGN_OR_RETURN(const Outcomes::Caller caller, ParseCaller(request.caller()));
      TD_RETURN_IF_ERROR(context.outcomes.CheckNotForgotten(request.request_id(), caller));
    }
  }
  using Reply = Deferred<v1::AbandonResponse>;
  return Reply{[journal = context.checkpointer.journal(), response](Reply::Done done) {
    if (!response.has_reply() || journal == nullptr || !journal->log.replies_wait())
      return std::move(done)(response);
    // The reply vouches for its write, which may still be waiting for its sync.
    journal->log.WhenSynced(
        journal->log.end(), [response, done = std::move(done)](const absl::Status& synced) mutable {
          std::move(done)(synced.ok() ? absl::StatusOr<v1::AbandonResponse>(response) : synced);
        });
  }};
}

}  // namespace tdserve::handlers
