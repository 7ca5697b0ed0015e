#include "server/rpc/service.h"

#include "server/rpc/waiting_reactor.h"
#include "tdserve/v1/service.grpc.pb.h"

namespace tdserve {
namespace {

// Each macro overrides one RPC and hands it to the handler of the same name.
// NOLINTBEGIN(bugprone-macro-parentheses): they declare methods.

#define TD_UNARY(Name, use)                                                                        \
  grpc::ServerUnaryReactor* Name(grpc::CallbackServerContext* context,                             \
                                 const v1::Name##Request* request, v1::Name##Response* response)   \
      override {                                                                                   \
    return new UnaryReactor(runtime_, *context, MemoryBudget::Use::use, &Handlers::Name, *request, \
                            *response);                                                            \
  }

#define TD_DOWNLOAD(Name)                                                                         \
  grpc::ServerWriteReactor<v1::Name##Response>* Name(grpc::CallbackServerContext* context,        \
                                                     const v1::Name##Request* request) override { \
    return new DownloadReactor<v1::Name##Request, v1::Name##Response>(runtime_, *context,         \
                                                                      &Handlers::Name, *request); \
  }

#define TD_UPLOAD(Name)                                                                          \
  grpc::ServerReadReactor<v1::Name##Request>* Name(grpc::CallbackServerContext* context,         \
                                                   v1::Name##Response* response) override {      \
    return new UploadReactor<v1::Name##Request, v1::Name##Response>(runtime_, *context,          \
                                                                    &Handlers::Name, *response); \
  }

#define TD_WAITING(Name)                                                                         \
  grpc::ServerUnaryReactor* Name(grpc::CallbackServerContext* context,                           \
                                 const v1::Name##Request* request, v1::Name##Response* response) \
      override {                                                                                 \
    return WaitingReactor<v1::Name##Request, v1::Name##Response>::Start(                         \
        runtime_, *context, &Handlers::Name, *request, *response);                               \
  }

// NOLINTEND(bugprone-macro-parentheses)

class Service final : public v1::TensorDictService::CallbackService {
 public:
  explicit Service(const Runtime& runtime) : runtime_(runtime) {}

  TD_UPLOAD(Put)
  TD_UNARY(SaveAs, kWrite)
  TD_UNARY(Delete, kWrite)
  TD_UNARY(List, kRead)
  TD_UNARY(Stat, kRead)
  TD_DOWNLOAD(Describe)
  TD_DOWNLOAD(Keys)
  TD_UNARY(ContainsKey, kRead)
  TD_DOWNLOAD(Get)
  TD_DOWNLOAD(Fetch)
  TD_UNARY(SplitKeys, kRead)
  TD_UNARY(UnflattenKeys, kRead)
  TD_UNARY(FlattenKeys, kRead)
  TD_DOWNLOAD(GroupBy)
  TD_UNARY(Snapshot, kRead)
  TD_UNARY(Renew, kRead)
  TD_UNARY(Release, kRead)
  TD_UPLOAD(Set)
  TD_UPLOAD(Update)
  TD_UNARY(DeleteKey, kRead)  // It frees memory, so it may use the headroom.
  TD_UNARY(SetLock, kWrite)
  TD_UPLOAD(Append)
  TD_WAITING(Wait)
  TD_DOWNLOAD(Sample)
  TD_WAITING(Take)
  TD_UPLOAD(SetRows)
  TD_UPLOAD(UpdateRows)
  TD_UNARY(GetStatus, kRead)

  grpc::ServerUnaryReactor* WriteBack(grpc::CallbackServerContext* context,
                                      const v1::WriteBackRequest* request,
                                      v1::WriteBackResponse* response) override {
    const bool may_write =
        runtime_.gate.RightsOf(*context).value_or(Rights::kRead) == Rights::kReadWrite;
    return new UnaryReactor(runtime_, *context, MemoryBudget::Use::kWrite,
                            may_write ? &Handlers::WriteBack : &Handlers::WriteBackNothing,
                            *request, *response);
  }

  grpc::ServerUnaryReactor* Checkpoint(grpc::CallbackServerContext* context,
                                       const v1::CheckpointRequest* request,
                                       v1::CheckpointResponse* response) override {
    return new CheckpointReactor(runtime_, *context, *request, *response);
  }

 private:
  const Runtime runtime_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeService(const Runtime& runtime) {
  return std::make_unique<Service>(runtime);
}

}  // namespace tdserve
