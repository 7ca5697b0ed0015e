#pragma once

#include <string>
#include <string_view>

namespace tdserve {

// What opens a lane of `kind`, which is "shared" or "direct": the kind, a colon and a digest.
// Whoever overhears it cannot open a lane of the other kind.
std::string WordFor(std::string_view kind, std::string_view ticket);

}  // namespace tdserve
