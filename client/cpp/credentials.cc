#include "client/cpp/credentials.h"

#include <cstdlib>

#include <absl/strings/ascii.h>

#include "core/base/errors.h"
#include "core/base/file.h"
#include "core/base/text.h"
#include "proto/rpc/tls.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

// Empty if there is none.
absl::StatusOr<std::string> TokenOf(const ClientOptions& options) {
  const bool given = !options.token.empty() || !options.token_file.empty();
  std::string text = given ? options.token : OrVariable({}, "TDSERVE_TOKEN");
  const std::string file = given ? options.token_file : OrVariable({}, "TDSERVE_TOKEN_FILE");
  if (text.empty() && file.empty()) return text;
  if (!text.empty() && !file.empty())
    return Error(Reason::kInvalidValue, "give a token or a token file, not both");
  const std::string source = file.empty() ? "the token" : Escape(file);
  if (!file.empty()) {
    TD_ASSIGN_OR_RETURN(text, WithContext(File::Read(file), source));
  }
  std::vector<std::string_view> lines = TrimmedLines(text);
  std::erase(lines, "");
  if (lines.size() == 1 && IsValidToken(lines[0])) return std::string(lines[0]);
  return Error(Reason::kInvalidValue, source,
               ": expected one word of visible ASCII, and nothing else");
}

}  // namespace

std::string OrVariable(std::string_view given, const char* variable) {
  const char* value = given.empty() ? std::getenv(variable) : nullptr;  // NOLINT(*-mt-unsafe)
  return std::string(value != nullptr ? value : given);
}

absl::StatusOr<Credentials> Credentials::From(const ClientOptions& options) {
  TD_ASSIGN_OR_RETURN(const std::string token, TokenOf(options));
  TD_ASSIGN_OR_RETURN(TlsFiles files,
                      ReadTlsFiles(OrVariable(options.ca_file, "TDSERVE_CA_FILE"),
                                   OrVariable(options.cert_file, "TDSERVE_CERT_FILE"),
                                   OrVariable(options.key_file, "TDSERVE_KEY_FILE")));
  const std::string tls_variable = absl::AsciiStrToLower(OrVariable({}, "TDSERVE_TLS"));
  const bool wants_tls = !tls_variable.empty() && tls_variable != "0" && tls_variable != "false";
  const bool tls = options.tls || wants_tls || !files.roots.empty() || !files.chain.empty();
  return Credentials{tls ? grpc::SslCredentials({std::move(files.roots), std::move(files.key),
                                                 std::move(files.chain)})
                         : grpc::InsecureChannelCredentials(),
                     token.empty() ? "" : absl::StrCat(kBearer, token), tls};
}

}  // namespace tdserve
