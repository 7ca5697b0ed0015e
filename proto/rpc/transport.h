#pragma once

#include <cstdint>
#include <string_view>

#include <absl/status/status.h>
#include <absl/time/time.h>
#include <grpcpp/client_context.h>
#include <grpcpp/server_context.h>

// What both ends of a connection must agree on.

namespace tdserve {

inline constexpr int kMaxRequestBytes = 64 << 20;

// A client pings when a call has been silent this long, and gives up after half as long again. The
// server must allow pings this frequent.
inline constexpr int kKeepaliveMs = 10'000;

// With these headers a retried call applies once, if it comes within the window.
inline constexpr const char* kRequestIdHeader = "tdserve-request-id";
inline constexpr const char* kInstanceHeader = "tdserve-instance";
// With this one too, a retry that comes later is refused. See service.proto.
inline constexpr const char* kCallerHeader = "tdserve-caller";
inline constexpr absl::Duration kOutcomeWindow = absl::Minutes(2);
// More than the calls that fit in one round trip of a pipeline.
inline constexpr uint64_t kNumbersPerRound = 1000;

inline constexpr const char* kAuthorizationHeader = "authorization";
inline constexpr std::string_view kBearer = "Bearer ";

// Whether `token` can travel in that header: visible ASCII, and not empty.
bool IsValidToken(std::string_view token);

// Puts the reason in a trailer, and cuts the message to what a trailer can safely carry.
grpc::Status ToGrpc(const absl::Status& status, grpc::ServerContextBase& context);

absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& context);

}  // namespace tdserve
