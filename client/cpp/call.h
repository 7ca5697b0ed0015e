#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <type_traits>

#include <grpcpp/grpcpp.h>

#include "client/cpp/connection.h"
#include "core/errors.h"
#include "proto/value_stream.h"

// The three shapes of RPC, as blocking calls that honour CallOptions.

namespace tdserve {

// The state of one RPC. It has its own completion queue because waiting on one can time out, which
// the synchronous API cannot; that is what gives streams an idle timeout.
class Call {
 public:
  Call(Connection& connection, const CallOptions& options);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  grpc::ClientContext* context() { return &context_; }
  grpc::CompletionQueue* queue() { return &queue_; }

  // Waits for the one operation in flight, and returns whether it succeeded.
  bool Wait();

  // Gives up, unless `cause` is OK. The first cause becomes the outcome.
  void Abort(const absl::Status& cause);

  absl::Status Outcome(const grpc::Status& status) const;

 private:
  const Connection& connection_;
  absl::Duration idle_timeout_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  absl::Status cause_;
  std::stop_callback<std::function<void()>> on_stop_;
};

// Refuses what the server could not even parse: text that is not UTF-8, or too many bytes.
absl::Status CheckRequest(const google::protobuf::Message& request);

template <typename Request, typename Reader>
using StubMethod = std::unique_ptr<Reader> (Stub::*)(grpc::ClientContext*, const Request&,
                                                     grpc::CompletionQueue*);

template <typename Request, typename Response>
absl::StatusOr<Response> CallUnary(
    Connection& connection, StubMethod<Request, grpc::ClientAsyncResponseReader<Response>> method,
    const Request& request, const CallOptions& options) {
  TD_RETURN_IF_ERROR(CheckRequest(request));
  Call call(connection, options);
  Response response;
  grpc::Status status;
  const auto rpc = (connection.stub().*method)(call.context(), request, call.queue());
  rpc->StartCall();
  rpc->Finish(&response, &status, &call);
  call.Wait();
  connection.CountSent(request.ByteSizeLong());
  connection.CountReceived(response.ByteSizeLong());
  TD_RETURN_IF_ERROR(call.Outcome(status));
  return response;
}

// Hands each message to `consume`, which returns a status.
template <typename Request, typename Response, typename Consume>
absl::Status CallStream(Connection& connection,
                        StubMethod<Request, grpc::ClientAsyncReader<Response>> method,
                        const Request& request, const CallOptions& options,
                        const Consume& consume) {
  TD_RETURN_IF_ERROR(CheckRequest(request));
  Call call(connection, options);
  const auto rpc = (connection.stub().*method)(call.context(), request, call.queue());
  rpc->StartCall(&call);
  connection.CountSent(request.ByteSizeLong());
  for (bool open = call.Wait(); open;) {
    Response response;
    rpc->Read(&response, &call);
    open = call.Wait();
    if (!open) break;
    connection.CountReceived(response.ByteSizeLong());
    if (const absl::Status consumed = CatchErrors([&] { return consume(response); });
        !consumed.ok()) {
      call.Abort(consumed);
      break;
    }
  }
  grpc::Status status;
  rpc->Finish(&status, &call);
  call.Wait();
  return call.Outcome(status);
}

// Receives a value. `on_first` sees the first message.
template <typename Request, typename Response>
absl::StatusOr<Value> Download(
    Connection& connection, StubMethod<Request, grpc::ClientAsyncReader<Response>> method,
    const Request& request, const DownloadOptions& options,
    std::type_identity_t<std::function<void(const Response&)>> on_first = {}) {
  ValueReader reader(options.device);
  TD_RETURN_IF_ERROR(CallStream(
      connection, method, request, options.call, [&](Response& response) -> absl::Status {
        if (on_first) std::exchange(on_first, nullptr)(response);
        TD_RETURN_IF_ERROR(reader.Add(*response.mutable_value()));
        if (options.call.on_progress)
          options.call.on_progress(reader.received_bytes(), reader.payload_bytes());
        return absl::OkStatus();
      }));
  return reader.Finish();
}

// Sends `value`, with the fields of `request` in the first message.
template <typename Request, typename Response>
absl::StatusOr<Response> Upload(Connection& connection,
                                std::unique_ptr<grpc::ClientAsyncWriter<Request>> (Stub::*method)(
                                    grpc::ClientContext*, Response*, grpc::CompletionQueue*),
                                Request request, const Value& value, const CallOptions& options) {
  TD_RETURN_IF_ERROR(CheckRequest(request));
  TD_ASSIGN_OR_RETURN(const std::unique_ptr<ValueWriter> writer, ValueWriter::Create(value));
  Call call(connection, options);
  Response response;
  call.context()->set_initial_metadata_corked(true);  // It leaves with the first message.
  const auto rpc = (connection.stub().*method)(call.context(), &response, call.queue());
  rpc->StartCall(&call);
  int64_t sent = 0;
  for (bool open = true; open && !writer->done(); request.Clear()) {
    v1::ValueChunk& chunk = *request.mutable_value();
    if (const absl::Status next = writer->Next(chunk); !next.ok()) {
      // Nothing may have been sent yet, and a corked call cannot finish before something is.
      call.Abort(next);
      rpc->WritesDone(&call);
      call.Wait();
      break;
    }
    grpc::WriteOptions write;
    if (writer->done()) {
      // The server commits on this chunk, perhaps after a timeout has returned the tensors to the
      // caller, so it must not refer to them.
      chunk.set_payload(absl::Cord(std::string(chunk.payload())));
      write.set_last_message();
    }
    connection.CountSent(request.ByteSizeLong());
    sent += static_cast<int64_t>(chunk.payload().size());
    rpc->Write(request, write, &call);
    open = call.Wait();
    if (open && options.on_progress) {
      call.Abort(CatchErrors([&] {
        options.on_progress(sent, writer->payload_bytes());
        return absl::OkStatus();
      }));
    }
  }
  grpc::Status status;
  rpc->Finish(&status, &call);
  call.Wait();
  connection.CountReceived(response.ByteSizeLong());
  TD_RETURN_IF_ERROR(call.Outcome(status));
  return response;
}

}  // namespace tdserve
