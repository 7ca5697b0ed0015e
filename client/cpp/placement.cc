#include "client/cpp/placement.h"

#include <algorithm>
#include <array>

#include <absl/strings/str_cat.h>
#include <openssl/sha.h>

namespace tdserve {
namespace {

std::string_view TagOf(std::string_view name) {
  const size_t open = name.find('{');
  const size_t close = name.find('}', open);
  return close == std::string_view::npos || close == open + 1
             ? name
             : name.substr(open + 1, close - open - 1);
}

}  // namespace

size_t OwnerOf(std::string_view name, absl::Span<const std::string> addresses) {
  if (addresses.size() == 1) return 0;
  const auto score = [&](const std::string& address) {
    const std::string text = absl::StrCat(address, "\n", TagOf(name));
    std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
    SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
    return digest;
  };
  return std::ranges::max_element(addresses, {}, score) - addresses.begin();
}

}  // namespace tdserve
