#include "proto/rpc/tls.h"

#include <memory>

#include <absl/cleanup/cleanup.h>
#include <openssl/err.h>
#include <openssl/pem.h>

#include "core/base/errors.h"
#include "core/base/file.h"
#include "core/base/text.h"

namespace tdserve {
namespace {

constexpr int64_t kMaxPemBytes = 16 << 20;

// Reads the file into `text`, and parses the first `what` in it.
template <typename T>
absl::StatusOr<std::shared_ptr<T>> ReadPem(const std::string& path, std::string& text,
                                           std::string_view what,
                                           T* (*parse)(BIO*, T**, pem_password_cb*, void*),
                                           void (*release)(T*)) {
  TD_ASSIGN_OR_RETURN(text, WithContext(File::Read(path, kMaxPemBytes), Escape(path)));
  const std::unique_ptr<BIO, decltype(&BIO_free)> input(
      BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
  const auto no_password = [](char*, int, int, void*) { return -1; };
  std::shared_ptr<T> parsed(parse(input.get(), nullptr, no_password, nullptr), release);
  if (parsed) return parsed;
  return Malformed(Escape(path), ": expected ", what, " in PEM format");
}

}  // namespace

absl::StatusOr<TlsFiles> ReadTlsFiles(const std::string& roots_path, const std::string& chain_path,
                                      const std::string& key_path) {
  if (chain_path.empty() != key_path.empty())
    return Error(Reason::kInvalidValue, "a certificate and its key must be given together");
  const absl::Cleanup forget_errors = [] { ERR_clear_error(); };
  TlsFiles files;
  if (!roots_path.empty())
    TD_RETURN_IF_ERROR(
        ReadPem(roots_path, files.roots, "a certificate", PEM_read_bio_X509, X509_free).status());
  if (chain_path.empty()) return files;
  TD_ASSIGN_OR_RETURN(const auto certificate, ReadPem(chain_path, files.chain, "a certificate",
                                                      PEM_read_bio_X509, X509_free));
  TD_ASSIGN_OR_RETURN(const auto key, ReadPem(key_path, files.key, "an unencrypted private key",
                                              PEM_read_bio_PrivateKey, EVP_PKEY_free));
  if (X509_check_private_key(certificate.get(), key.get()) == 1) return files;
  return Malformed(Escape(key_path), ": this is not the key of ", Escape(chain_path));
}

}  // namespace tdserve
