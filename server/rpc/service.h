#pragma once

#include <memory>

#include <grpcpp/impl/service_type.h>

#include "server/rpc/call.h"

namespace tdserve {

// tdserve.v1.TensorDictService. What `runtime` refers to must outlive it.
std::unique_ptr<grpc::Service> MakeService(const Runtime& runtime);

}  // namespace tdserve
