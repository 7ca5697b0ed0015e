#include "server/rpc/gate.h"

#include <algorithm>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <grpc/grpc_security_constants.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "core/base/errors.h"
#include "core/base/file.h"
#include "core/base/text.h"
#include "proto/rpc/tls.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

constexpr size_t kMinTokenBytes = 16;

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsOf(
    const ServerOptions& options) {
  if (options.tls_cert.empty()) return grpc::InsecureServerCredentials();
  TD_ASSIGN_OR_RETURN(TlsFiles files,
                      ReadTlsFiles(options.tls_client_ca, options.tls_cert, options.tls_key));
  // A certificate is verified in the handshake but demanded only by a call, so probes need none.
  grpc::SslServerCredentialsOptions ssl(files.roots.empty()
                                            ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                            : GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY);
  ssl.pem_root_certs = std::move(files.roots);
  ssl.pem_key_cert_pairs.push_back({std::move(files.key), std::move(files.chain)});
  return grpc::SslServerCredentials(ssl);
}

}  // namespace

std::string_view RequestHeader(const grpc::CallbackServerContext& context, const char* name) {
  const auto& headers = context.client_metadata();
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view()
                                : std::string_view(found->second.data(), found->second.size());
}

absl::StatusOr<Gate> Gate::Create(const ServerOptions& options) {
  Gate gate;
  TD_ASSIGN_OR_RETURN(gate.credentials_, CredentialsOf(options));
  gate.needs_certificate_ = !options.tls_client_ca.empty();
  if (!options.auth_tokens.empty())
    TD_RETURN_IF_ERROR(
        WithContext(gate.ReadTokens(options.auth_tokens), Escape(options.auth_tokens)));
  return gate;
}

Gate::Digest Gate::DigestOf(std::string_view token) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

absl::Status Gate::ReadTokens(const std::string& path) {
  TD_ASSIGN_OR_RETURN(const std::string text, File::Read(path));
  int number = 0;
  for (const std::string_view line : TrimmedLines(text)) {
    ++number;
    std::vector<std::string_view> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    words.erase(
        std::ranges::find_if(words, [](std::string_view word) { return word.starts_with('#'); }),
        words.end());
    if (words.empty()) continue;
    if (words.size() != 2 || (words[0] != "read-write" && words[0] != "read-only"))
      return Malformed("line ", number,
                       ": expected \"read-write TOKEN\" or \"read-only TOKEN\", in UTF-8");
    if (!IsValidToken(words[1]) || words[1].size() < kMinTokenBytes)
      return Malformed("line ", number, ": a token needs at least ", kMinTokenBytes,
                       " characters, all of them visible ASCII");
    const Token token{DigestOf(words[1]),
                      words[0] == "read-only" ? Rights::kRead : Rights::kReadWrite};
    if (std::ranges::count(tokens_, token.digest, &Token::digest) > 0)
      return Malformed("line ", number, ": this token is listed twice");
    tokens_.push_back(token);
  }
  return tokens_.empty() ? Malformed("it lists no token") : absl::OkStatus();
}

absl::StatusOr<Rights> Gate::RightsOf(const grpc::CallbackServerContext& context) const {
  if (needs_certificate_ &&
      context.auth_context()->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty())
    return Error(Reason::kUnauthenticated, "this server needs a client certificate");
  if (tokens_.empty()) return Rights::kReadWrite;
  const std::string_view header = RequestHeader(context, kAuthorizationHeader);
  if (!absl::StartsWithIgnoreCase(header, kBearer))
    return Error(Reason::kUnauthenticated, "this server needs a token");
  const Digest given = DigestOf(header.substr(kBearer.size()));
  const Token* match = nullptr;
  for (const Token& token : tokens_) {
    if (CRYPTO_memcmp(token.digest.data(), given.data(), given.size()) == 0) match = &token;
  }
  if (match == nullptr)
    return Error(Reason::kUnauthenticated, "this server does not know the token");
  return match->rights;
}

}  // namespace tdserve
