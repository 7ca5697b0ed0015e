#include "server/rpc/service.h"

#include <grpcpp/impl/server_callback_handlers.h>

#include "proto/rpc/methods.h"
#include "server/rpc/waiting_reactor.h"
#include "tdserve/v1/admin.grpc.pb.h"
#include "tdserve/v1/queue.grpc.pb.h"
#include "tdserve/v1/replay.grpc.pb.h"
#include "tdserve/v1/service.grpc.pb.h"

namespace tdserve {
namespace {

using Context = grpc::CallbackServerContext;

template <typename Generated>
struct OpenService final : Generated::Service {
  using Generated::Service::MarkMethodCallback;
};

// Binds each method to its handler, with the reactor that the handler's type calls for.
//
// gRPC's generated callback service would parse a request before we could check its token, and a
// hostile one takes gibibytes to parse. So this registers the same handler classes that generated
// code does, but has them leave the request as bytes. An upload's messages are read on demand
// anyway.
class Binder final : public Services {
 public:
  explicit Binder(const Runtime& runtime) : runtime_(runtime) {
    std::apply([this](auto... each) { (Bind(each), ...); }, handlers::kAll);
  }

  std::vector<grpc::Service*> all() override {
    return {&tensordicts_, &queues_, &replays_, &admin_};
  }

 private:
  template <typename Request, typename Response>
  void Bind(Handler<Request, Response> handler) {
    BindUnary<Request, Response>([this, handler](Context* context, const grpc::ByteBuffer* bytes,
                                                 Response* response) {
      const auto may_write = [&] {
        return runtime_.gate.RightsOf(*context).value_or(Rights::kRead) == Rights::kReadWrite;
      };
      return new UnaryReactor(runtime_, *context, ForCaller(handler, may_write), *bytes, *response);
    });
  }

  template <typename Request, typename Response>
  void Bind(Handler<Request, Awaited<Response>> handler) {
    BindUnary<Request, Response>(
        [this, handler](Context* context, const grpc::ByteBuffer* bytes, Response* response) {
          return WaitingReactor<Request, Response>::Start(runtime_, *context, handler, *bytes,
                                                          *response);
        });
  }

  template <typename Request, typename Response>
  void Bind(Handler<Request, Deferred<Response>> handler) {
    BindUnary<Request, Response>(
        [this, handler](Context* context, const grpc::ByteBuffer* bytes, Response* response) {
          return new DeferredReactor(runtime_, *context, handler, *bytes, *response);
        });
  }

  template <typename Request, typename Response>
  void Bind(Handler<Request, Producer<Response>> handler) {
    BindDownload<Request, Response>(handler);
  }

  template <typename Request, typename Response>
  void Bind(Handler<Request, Blocking<Producer<Response>>> handler) {
    BindDownload<Request, Response>(handler);
  }

  template <typename Request, typename Response>
  void Bind(Handler<Request, Upload<Response>> handler) {
    Register<Request>(new grpc::internal::CallbackClientStreamingHandler<Request, Response>(
        [this, handler](Context* context, Response* response) {
          return new UploadReactor<Request, Response>(runtime_, *context, handler, *response);
        }));
  }

  template <typename Request, typename Response>
  void Bind(Handler<Request, Blocking<Response>> handler) {
    BindUnary<Request, Response>([this, handler](Context* context, const grpc::ByteBuffer* bytes,
                                                 Response* response) {
      return new BlockingReactor<Request, Response>(runtime_, *context, handler, *bytes, *response);
    });
  }

  template <typename Request, typename Response>
  void Bind(Handler<Request, Upload<Blocking<Response>>> handler) {
    Register<Request>(new grpc::internal::CallbackClientStreamingHandler<Request, Response>(
        [this, handler](Context* context, Response* response) {
          return new UploadReactor<Request, Response, Blocking<Response>>(runtime_, *context,
                                                                          handler, *response);
        }));
  }

  template <typename Request, typename Response, typename Outcome>
  void BindDownload(Handler<Request, Outcome> handler) {
    Register<Request>(
        new grpc::internal::CallbackServerStreamingHandler<grpc::ByteBuffer, Response>(
            [this, handler](Context* context, const grpc::ByteBuffer* bytes) {
              return new DownloadReactor<Request, Response, Outcome>(runtime_, *context, handler,
                                                                     *bytes);
            }));
  }

  template <typename Request, typename Response, typename Start>
  void BindUnary(Start start) {
    Register<Request>(new grpc::internal::CallbackUnaryHandler<grpc::ByteBuffer, Response>(start));
  }

  // Takes ownership of `handler`.
  template <typename Request>
  void Register(grpc::internal::MethodHandler* handler) {
    const google::protobuf::MethodDescriptor& method = MethodOf(*Request::descriptor());
    if (method.service()->full_name() == v1::QueueService::service_full_name()) {
      queues_.MarkMethodCallback(method.index(), handler);
    } else if (method.service()->full_name() == v1::ReplayService::service_full_name()) {
      replays_.MarkMethodCallback(method.index(), handler);
    } else if (method.service()->full_name() == v1::AdminService::service_full_name()) {
      admin_.MarkMethodCallback(method.index(), handler);
    } else {
      tensordicts_.MarkMethodCallback(method.index(), handler);
    }
  }

  const Runtime runtime_;
  OpenService<v1::TensorDictService> tensordicts_;
  OpenService<v1::QueueService> queues_;
  OpenService<v1::ReplayService> replays_;
  OpenService<v1::AdminService> admin_;
};

}  // namespace

std::unique_ptr<Services> Services::Make(const Runtime& runtime) {
  return std::make_unique<Binder>(runtime);
}

}  // namespace tdserve
