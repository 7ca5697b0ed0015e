#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <type_traits>

#include <absl/functional/function_ref.h>
#include <absl/time/clock.h>
#include <grpcpp/grpcpp.h>

#include "client/cpp/fiber.h"
#include "client/cpp/lane_call.h"
#include "core/base/errors.h"
#include "proto/codec/value_stream.h"
#include "proto/rpc/methods.h"

// The shapes of RPC, as blocking calls that honour CallOptions and are retried. Each attempt takes
// a lane if it can have one, and otherwise gRPC. On a Fiber they block only that, and take gRPC.

namespace tdserve {

enum class Effect : uint8_t { kReads, kWrites, kWaitsAndReads, kWaitsAndWrites };

// Calls `attempt` until it gives something other than UNAVAILABLE or the time for retries is up.
absl::Status Retry(Connection& connection, const CallOptions& options, Effect effect,
                   absl::FunctionRef<absl::Status(const RequestId&)> attempt);

// How long a stopped Async call may take to find out, or to undo, what it has done.
inline constexpr absl::Duration kTimeToAbandon = absl::Seconds(5);

// As Retry, for a method with one response. If a stop ends it on a Fiber, this has the server
// abandon the call, and so either fills `response` after all or knows that it never applies.
absl::Status RetryOrAbandon(Connection& connection, const CallOptions& options, Effect effect,
                            const google::protobuf::Descriptor& request_type,
                            google::protobuf::Message& response,
                            absl::FunctionRef<absl::Status(const RequestId&)> attempt);

// Null if calls should go over gRPC.
absl::StatusOr<std::unique_ptr<Lane>> TakeLane(Connection& connection, const CallOptions& options);

// The state of one attempt over gRPC. It uses a completion queue, its own or its Fiber's, because
// waiting on one can time out, which the synchronous API cannot; that gives streams an idle
// timeout.
class Call {
 public:
  Call(Connection& connection, const CallOptions& options, const RequestId& id);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  grpc::ClientContext* context() { return &context_; }
  grpc::CompletionQueue* queue() { return own_queue_ ? &*own_queue_ : event_.fiber->queue(); }
  void* tag() { return &event_; }

  // Waits for the one operation in flight, and returns whether it succeeded.
  bool Wait();

  // For a reply that the server holds back on purpose.
  void set_idle_timeout(absl::Duration timeout) { idle_timeout_ = timeout; }

  // Gives up, unless `cause` is OK. The first cause becomes the outcome.
  void Abort(const absl::Status& cause);

  absl::Status Outcome(const grpc::Status& status) const;
  absl::Status OutcomeOfDownload(const grpc::Status& status) const;

 private:
  const Connection& connection_;
  absl::Duration idle_timeout_;
  Fiber::Event event_{Fiber::Current()};
  std::optional<grpc::CompletionQueue> own_queue_;  // Unless it is on a Fiber.
  grpc::ClientContext context_;
  absl::Status cause_;
  std::stop_token stop_token_;
  std::stop_callback<std::function<void()>> on_stop_;
};

inline int64_t CeilToMs(absl::Duration duration) {
  return absl::ToInt64Milliseconds(absl::Ceil(duration, absl::Milliseconds(1)));
}

// Refuses what the server could not even parse: text that is not UTF-8, or too many bytes.
absl::Status CheckRequest(const google::protobuf::Message& request);

template <typename Request, typename Reader, typename AnyStub = Stub>
using StubMethod = std::unique_ptr<Reader> (AnyStub::*)(grpc::ClientContext*, const Request&,
                                                        grpc::CompletionQueue*);

template <typename Request, typename Response, typename AnyStub>
absl::Status AttemptUnary(
    Connection& connection,
    StubMethod<Request, grpc::ClientAsyncResponseReader<Response>, AnyStub> method,
    const Request& request, const CallOptions& options, const RequestId& id, Response& response) {
  TD_ASSIGN_OR_RETURN(const auto on_lane, ClientLaneCall::Start<Request>(connection, options, id));
  if (on_lane != nullptr) {
    TD_RETURN_IF_ERROR(on_lane->Send(request, /*is_last=*/true).status());
    return on_lane->ReceiveOnly(response);
  }
  Call call(connection, options, id);
  grpc::Status status;
  const auto rpc = (connection.stub<AnyStub>().*method)(call.context(), request, call.queue());
  rpc->StartCall();
  rpc->Finish(&response, &status, call.tag());
  call.Wait();
  connection.CountSent(request.ByteSizeLong());
  connection.CountReceived(response.ByteSizeLong());
  return call.Outcome(status);
}

template <typename Request, typename Response, typename AnyStub>
absl::StatusOr<Response> CallUnary(
    Connection& connection,
    StubMethod<Request, grpc::ClientAsyncResponseReader<Response>, AnyStub> method,
    const Request& request, const CallOptions& options) {
  const bool applies_once = RulesOf(MethodOf(*Request::descriptor())).applies_once();
  TD_RETURN_IF_ERROR(CheckRequest(request));
  Response response;
  TD_RETURN_IF_ERROR(
      RetryOrAbandon(connection, options, applies_once ? Effect::kWrites : Effect::kReads,
                     *Request::descriptor(), response, [&](const RequestId& id) {
                       return AttemptUnary(connection, method, request, options, id, response);
                     }));
  return response;
}

// For a request with a timeout of its own, of which each attempt gets what is left.
template <typename Request, typename Response, typename AnyStub>
absl::StatusOr<Response> CallWaiting(
    Connection& connection,
    StubMethod<Request, grpc::ClientAsyncResponseReader<Response>, AnyStub> method, Request request,
    absl::Duration timeout, CallOptions options) {
  TD_RETURN_IF_ERROR(CheckRequest(request));
  options.idle_timeout = absl::InfiniteDuration();
  const absl::Time end = absl::Now() + timeout;
  Response response;
  TD_RETURN_IF_ERROR(RetryOrAbandon(
      connection, options, Effect::kWaitsAndWrites, *Request::descriptor(), response,
      [&](const RequestId& id) {
        if (timeout != absl::InfiniteDuration())
          request.set_timeout_ms(CeilToMs(request.has_timeout_ms()
                                              ? std::max(end - absl::Now(), absl::ZeroDuration())
                                              : timeout));
        return AttemptUnary(connection, method, request, options, id, response);
      }));
  return response;
}

// Hands each message to `consume`, which says whether more may follow. On a lane, a payload is
// not in its message, and `consume` is given a function that reads it.
template <typename Response, typename Consume>
absl::Status ReceiveAll(ClientLaneCall& on_lane, const Consume& consume) {
  const auto read_payload = [&](ValueReader& reader) { return on_lane.ReadPayload(reader); };
  // Reused, so that a message with many keys takes the memory of the one before.
  for (Response response;; response.Clear()) {
    TD_ASSIGN_OR_RETURN(const bool has_message, on_lane.Receive(response));
    if (!has_message) return absl::OkStatus();
    TD_RETURN_IF_ERROR(CatchErrors([&]() -> absl::StatusOr<bool> {
                         return consume(response, read_payload);
                       }).status());
  }
}

// `consume` is as for ReceiveAll.
template <typename Request, typename Response, typename AnyStub, typename Consume>
absl::Status AttemptStream(Connection& connection,
                           StubMethod<Request, grpc::ClientAsyncReader<Response>, AnyStub> method,
                           const Request& request, const CallOptions& options,
                           const Consume& consume) {
  TD_ASSIGN_OR_RETURN(const auto on_lane, ClientLaneCall::Start<Request>(connection, options, {}));
  if (on_lane != nullptr) {
    TD_RETURN_IF_ERROR(on_lane->Send(request, /*is_last=*/true).status());
    return ReceiveAll<Response>(*on_lane, consume);
  }
  const auto read_payload = [](ValueReader&) { return absl::OkStatus(); };
  Call call(connection, options, {});
  const auto rpc = (connection.stub<AnyStub>().*method)(call.context(), request, call.queue());
  rpc->StartCall(call.tag());
  connection.CountSent(request.ByteSizeLong());
  if (kMayWait<Request>) call.set_idle_timeout(absl::InfiniteDuration());
  for (bool more = call.Wait(); more;) {
    Response response;
    rpc->Read(&response, call.tag());
    if (!call.Wait()) break;
    call.set_idle_timeout(options.idle_timeout);
    connection.CountReceived(response.ByteSizeLong());
    const absl::StatusOr<bool> consumed =
        CatchErrors([&]() -> absl::StatusOr<bool> { return consume(response, read_payload); });
    call.Abort(consumed.status());
    more = consumed.value_or(false);
  }
  grpc::Status status;
  rpc->Finish(&status, call.tag());
  call.Wait();
  return call.OutcomeOfDownload(status);
}

template <typename Request, typename Response>
absl::StatusOr<std::vector<Response>> Collect(
    Connection& connection, StubMethod<Request, grpc::ClientAsyncReader<Response>> method,
    const Request& request, const CallOptions& options) {
  TD_RETURN_IF_ERROR(CheckRequest(request));
  std::vector<Response> replies;
  TD_RETURN_IF_ERROR(Retry(connection, options, Effect::kReads, [&](const RequestId&) {
    replies.clear();
    return AttemptStream(connection, method, request, options,
                         [&](Response& response, const auto&) {
                           replies.push_back(std::move(response));
                           return true;
                         });
  }));
  return replies;
}

// Receives a value. `on_first` sees the first message of each attempt.
template <typename Request, typename Response, typename AnyStub>
absl::StatusOr<Value> Download(
    Connection& connection, StubMethod<Request, grpc::ClientAsyncReader<Response>, AnyStub> method,
    const Request& request, const DownloadOptions& options,
    const std::type_identity_t<std::function<void(const Response&)>>& on_first = {}) {
  TD_RETURN_IF_ERROR(CheckRequest(request));
  Value value;
  TD_RETURN_IF_ERROR(
      Retry(connection, options.call, kMayWait<Request> ? Effect::kWaitsAndReads : Effect::kReads,
            [&](const RequestId&) -> absl::Status {
              ValueReader reader(options.device);
              bool first = true;
              TD_RETURN_IF_ERROR(AttemptStream(
                  connection, method, request, options.call,
                  [&](Response& response, const auto& read_payload) -> absl::StatusOr<bool> {
                    if (std::exchange(first, false) && on_first) on_first(response);
                    TD_RETURN_IF_ERROR(reader.Add(*response.mutable_value()));
                    TD_RETURN_IF_ERROR(read_payload(reader));
                    if (options.call.on_progress)
                      options.call.on_progress(reader.received_bytes(), reader.payload_bytes());
                    return !reader.is_complete();
                  }));
              TD_ASSIGN_OR_RETURN(value, reader.Finish());
              return absl::OkStatus();
            }));
  return value;
}

template <typename Request, typename Response, typename AnyStub>
using UploadMethod = std::unique_ptr<grpc::ClientAsyncWriter<Request>> (AnyStub::*)(
    grpc::ClientContext*, Response*, grpc::CompletionQueue*);

template <typename Request, typename Response>
absl::Status UploadOnLane(ClientLaneCall& call, Request request, ValueWriter& writer,
                          const CallOptions& options, Response& response) {
  int64_t sent = 0;
  for (bool wants_more = true; wants_more; request.Clear()) {
    TD_RETURN_IF_ERROR(writer.Next(*request.mutable_value()));
    sent += static_cast<int64_t>(request.value().payload().size());
    if (request.has_source()) request.clear_value();
    TD_ASSIGN_OR_RETURN(wants_more, call.Send(request, writer.done()));
    TD_RETURN_IF_ERROR(CatchErrors([&] {
      if (options.on_progress) options.on_progress(sent, writer.payload_bytes());
      return absl::OkStatus();
    }));
  }
  return call.ReceiveOnly(response);
}

template <typename Request, typename Response, typename AnyStub>
absl::Status AttemptUpload(Connection& connection, UploadMethod<Request, Response, AnyStub> method,
                           Request request, const Value& value, const CallOptions& options,
                           const RequestId& id, Response& response) {
  TD_ASSIGN_OR_RETURN(Disassembled parts, DisassembleTied(value));
  TD_ASSIGN_OR_RETURN(const std::unique_ptr<ValueWriter> writer, ValueWriter::Of(std::move(parts)));
  TD_ASSIGN_OR_RETURN(const auto on_lane, ClientLaneCall::Start<Request>(connection, options, id));
  if (on_lane != nullptr)
    return UploadOnLane(*on_lane, std::move(request), *writer, options, response);
  Call call(connection, options, id);
  call.context()->set_initial_metadata_corked(true);  // It leaves with the first message.
  const auto rpc = (connection.stub<AnyStub>().*method)(call.context(), &response, call.queue());
  rpc->StartCall(call.tag());
  int64_t sent = 0;
  for (bool open = true; open && !writer->done(); request.Clear()) {
    v1::ValueChunk& chunk = *request.mutable_value();
    if (const absl::Status next = writer->Next(chunk); !next.ok()) {
      // Nothing may have been sent yet, and a corked call cannot finish before something is.
      call.Abort(next);
      rpc->WritesDone(call.tag());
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
    sent += static_cast<int64_t>(chunk.payload().size());
    if (request.has_source()) request.clear_value();
    connection.CountSent(request.ByteSizeLong());
    rpc->Write(request, write, call.tag());
    open = call.Wait();
    if (open && options.on_progress) {
      call.Abort(CatchErrors([&] {
        options.on_progress(sent, writer->payload_bytes());
        return absl::OkStatus();
      }));
    }
  }
  if (kMayWait<Request>) call.set_idle_timeout(absl::InfiniteDuration());
  grpc::Status status;
  rpc->Finish(&status, call.tag());
  call.Wait();
  connection.CountReceived(response.ByteSizeLong());
  return call.Outcome(status);
}

// Sends `value`, with the fields of `request` in the first message. If that has a source, `value`
// is none.
template <typename Request, typename Response, typename AnyStub>
absl::StatusOr<Response> Upload(Connection& connection,
                                UploadMethod<Request, Response, AnyStub> method,
                                const Request& request, const Value& value,
                                const CallOptions& options) {
  TD_RETURN_IF_ERROR(CheckRequest(request));
  Response response;
  const Effect effect = kMayWait<Request> ? Effect::kWaitsAndWrites : Effect::kWrites;
  TD_RETURN_IF_ERROR(RetryOrAbandon(
      connection, options, effect, *Request::descriptor(), response, [&](const RequestId& id) {
        return AttemptUpload(connection, method, request, value, options, id, response);
      }));
  return response;
}

}  // namespace tdserve
