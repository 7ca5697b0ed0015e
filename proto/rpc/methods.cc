#include "proto/rpc/methods.h"

#include <vector>

#include <absl/container/flat_hash_map.h>

#include "tdserve/v1/admin.pb.h"

namespace tdserve {

using google::protobuf::Descriptor;
using google::protobuf::MethodDescriptor;

absl::Span<const MethodDescriptor* const> AllMethods() {
  static const auto* const all = [] {
    auto* methods = new std::vector<const MethodDescriptor*>;
    for (const Descriptor* in_file :
         {v1::View::descriptor(), v1::QueueSettings::descriptor(), v1::ReplaySettings::descriptor(),
          v1::ExportedName::descriptor()}) {
      const google::protobuf::ServiceDescriptor& service = *in_file->file()->service(0);
      for (int i = 0; i < service.method_count(); ++i) methods->push_back(service.method(i));
    }
    return methods;
  }();
  return *all;
}

const MethodDescriptor& MethodOf(const Descriptor& request) {
  static const auto* const by_request = [] {
    auto* methods = new absl::flat_hash_map<const Descriptor*, const MethodDescriptor*>;
    for (const MethodDescriptor* method : AllMethods())
      methods->emplace(method->input_type(), method);
    return methods;
  }();
  return *by_request->at(&request);
}

}  // namespace tdserve
