#include "proto/lane/ticket.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <openssl/sha.h>

namespace tdserve {

std::string WordFor(std::string_view kind, std::string_view ticket) {
  const std::string text = absl::StrCat(kind, ":", ticket);
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return absl::StrCat(kind, ":", absl::BytesToHexString(digest));
}

}  // namespace tdserve
