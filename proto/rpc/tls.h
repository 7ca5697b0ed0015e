#pragma once

#include <string>

#include <absl/status/statusor.h>

namespace tdserve {

// The PEM text that one end of a connection needs; empty where no file was named.
struct TlsFiles {
  std::string roots;
  std::string chain;
  std::string key;
};

// Fails, naming the file, on what gRPC would report only as a failed bind or handshake: a file
// without a certificate or an unencrypted key, or a key that is not the certificate's.
absl::StatusOr<TlsFiles> ReadTlsFiles(const std::string& roots_path, const std::string& chain_path,
                                      const std::string& key_path);

}  // namespace tdserve
