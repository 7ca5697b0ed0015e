#include "proto/rpc/transport.h"

#include <algorithm>

#include <absl/strings/ascii.h>

#include "core/base/text.h"
#include "tdserve/status.h"

namespace tdserve {
namespace {

constexpr const char* kReasonTrailer = "tdserve-reason";

// Trailers are rejected at random from 8 KB on, and percent-encoding may triple the message.
constexpr size_t kMaxMessageBytes = 2000;

}  // namespace

bool IsValidToken(std::string_view token) {
  return !token.empty() && std::ranges::all_of(token, absl::ascii_isgraph);
}

grpc::Status ToGrpc(const absl::Status& status, grpc::ServerContextBase& context) {
  if (status.ok()) return grpc::Status::OK;
  if (const auto reason = ReasonOf(status)) {
    context.AddTrailingMetadata(kReasonTrailer, std::string(ReasonName(*reason)));
  }
  return {static_cast<grpc::StatusCode>(status.code()),
          Abbreviate(status.message(), kMaxMessageBytes)};
}

absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& context) {
  if (status.ok()) return absl::OkStatus();
  const auto& trailers = context.GetServerTrailingMetadata();
  if (const auto found = trailers.find(kReasonTrailer); found != trailers.end()) {
    if (const auto reason = ParseReason({found->second.data(), found->second.size()})) {
      return MakeError(*reason, status.error_message());
    }
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace tdserve
