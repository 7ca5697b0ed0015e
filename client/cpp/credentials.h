#pragma once

#include <memory>
#include <string>
#include <string_view>

#include <grpcpp/security/credentials.h>

#include "tdserve/client.h"

namespace tdserve {

// `given`, unless that is empty, and then the variable, which may be too.
std::string OrVariable(std::string_view given, const char* variable);

struct Credentials {
  // Reads the files that `options` names. No error shows the token.
  static absl::StatusOr<Credentials> From(const ClientOptions& options);

  std::shared_ptr<grpc::ChannelCredentials> channel;
  std::string authorization;  // The header's value; empty without a token.
  bool uses_tls = false;
};

}  // namespace tdserve
