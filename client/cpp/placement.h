#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include <absl/types/span.h>

namespace tdserve {

// The position in `addresses` of the server that `name` belongs on, by rendezvous hashing as
// docs/many-servers.md gives it. The order of the addresses does not matter.
size_t OwnerOf(std::string_view name, absl::Span<const std::string> addresses);

}  // namespace tdserve
