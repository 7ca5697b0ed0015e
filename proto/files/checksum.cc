#include "proto/files/checksum.h"

#include <absl/strings/str_format.h>
#include <xxhash.h>

namespace tdserve {

Checksum::Checksum()
    : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  XXH3_64bits_reset(state_.get());
}

Checksum& Checksum::Add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Checksum::Digest() const {
  return absl::StrFormat("%016x", XXH3_64bits_digest(state_.get()));
}

uint64_t HashOf(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace tdserve
