#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include "core/base/errors.h"
#include "core/base/text.h"
#include "proto/rpc/address.h"
#include "server/durability/log_file.h"
#include "tdserve/server.h"

namespace tdserve {
namespace {

absl::Status CheckAddress(std::string_view flag, std::string_view address, bool may_be_socket) {
  if (may_be_socket && address.starts_with(kUnixScheme)) return absl::OkStatus();
  const size_t colon = address.rfind(':');
  const std::string_view digits = address.substr(colon + 1);
  uint32_t port = 0;
  if (colon != 0 && colon != std::string::npos && absl::SimpleAtoi(digits, &port) &&
      port <= 65535 && address.find(',') == std::string::npos)
    return absl::OkStatus();
  return Error(Reason::kInvalidValue, flag, ": cannot listen on ", Quote(address),
               ": expected HOST:PORT", may_be_socket ? " or unix:PATH" : "");
}

}  // namespace

absl::Status ServerOptions::Validate() const {
  const auto invalid = [](const auto&... parts) { return Error(Reason::kInvalidValue, parts...); };
  TD_RETURN_IF_ERROR(CheckAddress("--listen", listen, /*may_be_socket=*/true));
  if (direct_listen != "auto" && direct_listen != "off") {
    if (!CheckAddress("--direct-listen", direct_listen, /*may_be_socket=*/false).ok())
      return invalid("--direct-listen expects HOST:PORT, auto or off, got ", Quote(direct_listen));
    if (!tls_cert.empty())
      return Error(Reason::kInvalidValue,
                   "--direct-listen is not encrypted, so it cannot be used with --tls-cert");
  }
  const bool has_path = shared_listen.starts_with(kUnixScheme) && shared_listen != kUnixScheme;
  if (shared_listen != "auto" && shared_listen != "off" && !has_path)
    return Error(Reason::kInvalidValue, "--shared-listen expects unix:PATH, auto or off, got ",
                 Quote(shared_listen));
  if (max_shared_bytes < 0)
    return Error(Reason::kInvalidValue, "--max-shared-bytes must not be negative");
  if (!health_listen.empty())
    TD_RETURN_IF_ERROR(CheckAddress("--health-listen", health_listen, /*may_be_socket=*/true));
  if (!metrics_listen.empty())
    TD_RETURN_IF_ERROR(CheckAddress("--metrics-listen", metrics_listen, /*may_be_socket=*/false));
  TD_RETURN_IF_ERROR(limits.Validate());
  if (workers < 0 || workers > 4096) return invalid("--workers must be from 0 to 4096");
  if (result_ttl < absl::Milliseconds(100) || result_ttl > absl::Hours(24 * 365))
    return invalid("--result-ttl must be from 100ms to a year");
  if (device_timeout < absl::Seconds(1)) return invalid("--device-timeout must be at least 1s");
  if (checkpoint_interval < absl::ZeroDuration())
    return invalid("--checkpoint-interval must not be negative");
  if (durability != "checkpoint" && durability != "log" && durability != "sync")
    return invalid("--durability expects checkpoint, log or sync, got ", Quote(durability));
  if (durability != "checkpoint" && data_dir.empty())
    return invalid("--durability ", durability, " needs --data-dir");
  if (!drop_log_from.empty() && LogPlace::Parse(drop_log_from) && data_dir.empty())
    return invalid("--drop-log-from needs --data-dir");
  if (max_log_bytes < int64_t{1} << 20) return invalid("--max-log-bytes must be at least 1MiB");
  if (!drop_log_from.empty() && !LogPlace::Parse(drop_log_from))
    return invalid("--drop-log-from expects a place such as log-00000001.wal:4096, got ",
                   Quote(drop_log_from));
  if (tls_cert.empty() != tls_key.empty() || (tls_cert.empty() && !tls_client_ca.empty()))
    return invalid("TLS needs both --tls-cert and --tls-key");
  if (!IsLoopback(listen) && auth_tokens.empty() && tls_client_ca.empty() && !insecure) {
    return invalid("anyone who reaches ", Quote(listen),
                   " could read and change everything; give --auth-tokens or --tls-client-ca, or "
                   "accept that with --insecure");
  }
  return absl::OkStatus();
}

}  // namespace tdserve
