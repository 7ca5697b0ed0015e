#pragma once

#include <string>

#include "server/handlers/handlers.h"
#include "tdserve/v1/write_log.pb.h"

namespace tdserve::handlers {

// Applies a write of the log again, before the server takes calls, and returns its serialised
// reply. Most go through their call's own handler, so a new call needs nothing here as long as its
// outcome follows from its request and the name that it writes.
absl::StatusOr<std::string> Redo(const Context& context, const v1::LoggedWrite& write,
                                 const Value& value);

}  // namespace tdserve::handlers
