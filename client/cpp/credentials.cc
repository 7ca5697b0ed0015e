#include "client/cpp/credentials.h"

#include <cstdlib>

#include "core/errors.h"
#include "core/file.h"
#include "core/text.h"
#include "proto/tls.h"
#include "proto/transport.h"

namespace tdserve {
namespace {

// Empty if there is none.
absl::StatusOr<std::string> TokenOf(const ClientOptions& options) {
  std::string text = options.token;
  std::string source = "the token";
  if (!options.token_file.empty()) {
    if (!text.empty())
      return Error(Reason::kInvalidValue, "give a token or a token file, not both");
    source = Escape(options.token_file);
    TD_ASSIGN_OR_RETURN(text, WithContext(File::Read(options.token_file), source));
  } else if (text.empty()) {
    source = "TDSERVE_TOKEN";
    const char* variable = std::getenv(source.c_str());  // NOLINT(concurrency-mt-unsafe)
    text = variable != nullptr ? variable : "";
    if (text.empty()) return text;
  }
  std::vector<std::string_view> lines = TrimmedLines(text);
  std::erase(lines, "");
  if (lines.size() == 1 && IsValidToken(lines[0])) return std::string(lines[0]);
  return Error(Reason::kInvalidValue, source,
               ": expected one word of visible ASCII, and nothing else");
}

}  // namespace

absl::StatusOr<Credentials> Credentials::From(const ClientOptions& options) {
  TD_ASSIGN_OR_RETURN(const std::string token, TokenOf(options));
  TD_ASSIGN_OR_RETURN(TlsFiles files,
                      ReadTlsFiles(options.ca_file, options.cert_file, options.key_file));
  const bool tls = options.tls || !files.roots.empty() || !files.chain.empty();
  return Credentials{tls ? grpc::SslCredentials({std::move(files.roots), std::move(files.key),
                                                 std::move(files.chain)})
                         : grpc::InsecureChannelCredentials(),
                     token.empty() ? "" : absl::StrCat(kBearer, token)};
}

}  // namespace tdserve
