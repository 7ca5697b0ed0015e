#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace tdserve {

// XXH3, 64 bits, as 16 hexadecimal digits.
class Checksum {
 public:
  Checksum();

  Checksum& Add(std::string_view bytes);
  std::string Digest() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

// The same of bytes that are all at hand, as a number.
uint64_t HashOf(std::string_view bytes, uint64_t seed = 0);

}  // namespace tdserve
