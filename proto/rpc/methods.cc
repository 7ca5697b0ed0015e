#include "proto/rpc/methods.h"

#include <absl/container/flat_hash_map.h>

namespace tdserve {

using google::protobuf::Descriptor;
using google::protobuf::MethodDescriptor;

const google::protobuf::ServiceDescriptor& TheService() {
  return *v1::View::descriptor()->file()->service(0);
}

const MethodDescriptor& MethodOf(const Descriptor& request) {
  static const auto* const by_request = [] {
    auto* methods = new absl::flat_hash_map<const Descriptor*, const MethodDescriptor*>;
    for (int i = 0; i < TheService().method_count(); ++i)
      methods->emplace(TheService().method(i)->input_type(), TheService().method(i));
    return methods;
  }();
  return *by_request->at(&request);
}

}  // namespace tdserve
