#pragma once

#include <memory>
#include <vector>

#include <grpcpp/impl/service_type.h>

#include "server/rpc/call.h"

namespace tdserve {

// The services of the protocol, with their handlers bound.
class Services {
 public:
  // What `runtime` refers to must outlive them.
  static std::unique_ptr<Services> Make(const Runtime& runtime);

  virtual ~Services() = default;
  virtual std::vector<grpc::Service*> all() = 0;
};

}  // namespace tdserve
