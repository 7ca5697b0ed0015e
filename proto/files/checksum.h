#pragma once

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

}  // namespace tdserve
