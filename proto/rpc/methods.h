#pragma once

#include <absl/types/span.h>
#include <google/protobuf/descriptor.h>

#include "tdserve/v1/service.pb.h"

// What the protocol says about each method. Every method has a request type of its own, by which
// it is found.

namespace tdserve {

// Of every service.
absl::Span<const google::protobuf::MethodDescriptor* const> AllMethods();

// Throws std::out_of_range for a message that is no method's request.
const google::protobuf::MethodDescriptor& MethodOf(const google::protobuf::Descriptor& request);

inline const v1::CallRules& RulesOf(const google::protobuf::MethodDescriptor& method) {
  return method.options().GetExtension(v1::call);
}

}  // namespace tdserve
