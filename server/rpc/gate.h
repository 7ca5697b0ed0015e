#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>

#include "server/runtime/rights.h"
#include "tdserve/server.h"

namespace tdserve {

// Decides who may call: TLS, client certificates and bearer tokens. Immutable. No message of it
// holds a token, or any other part of the token file.
class Gate {
 public:
  // Reads the files that `options` names.
  static absl::StatusOr<Gate> Create(const ServerOptions& options);

  const std::shared_ptr<grpc::ServerCredentials>& credentials() const { return credentials_; }

  // kUnauthenticated for a caller without the certificate or the token that is asked for.
  absl::StatusOr<Rights> RightsOf(const grpc::CallbackServerContext& context) const;

 private:
  // Digests have one length, so comparing them shows nothing of a token's.
  using Digest = std::array<unsigned char, 32>;
  struct Token {
    Digest digest;
    Rights rights;
  };

  Gate() = default;
  static Digest DigestOf(std::string_view token);
  absl::Status ReadTokens(const std::string& path);

  std::shared_ptr<grpc::ServerCredentials> credentials_;
  bool needs_certificate_ = false;
  std::vector<Token> tokens_;
};

// The value of a request's header, or an empty string.
std::string_view RequestHeader(const grpc::CallbackServerContext& context, const char* name);

}  // namespace tdserve
