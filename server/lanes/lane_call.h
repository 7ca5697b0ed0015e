#pragma once

#include <memory>
#include <string>
#include <utility>

#include <absl/synchronization/notification.h>

#include "proto/lane/lane_values.h"
#include "server/rpc/blocked_call.h"

namespace tdserve {

// One lane as the server keeps it between calls. It is the Exchange of each.
class Session final : public Exchange {
 public:
  Session(const Runtime& runtime, Lane& lane, Rights rights)
      : runtime_(runtime), lane_(lane), rights_(rights) {}

  // Serves calls until the lane breaks, is closed, or has been idle for two minutes. `on_busy` is
  // told when each begins and ends, and stops it by returning false.
  void Run(absl::FunctionRef<bool(bool is_busy)> on_busy);

  absl::StatusOr<Rights> RightsOfClient() const override { return rights_; }
  std::string_view Header(const char* name) const override;
  bool HasClientGone() const override;
  std::string DescribeClient() const override { return PeerOf(lane_.socket()); }

 private:
  friend class LaneCall;

  void WatchForSilence();
  absl::Status ServeCall();
  absl::StatusOr<std::string_view> ReceiveMessage();
  // Sends the status, and skips the rest of the request.
  absl::Status EndCall(const absl::Status& status);

  const Runtime& runtime_;
  Lane& lane_;
  const Rights rights_;
  mutable std::atomic<int64_t> seen_client_at_ns_ = 0;
  std::vector<std::string> lines_;          // The present call's method and headers.
  bool has_more_messages_ = false;          // In the present request.
  std::shared_ptr<void> free_after_reply_;  // What a download held, which can take long to free.
  bool has_sent_end_ = false;               // Of the present call, by ReplyEarly.
  absl::Status failure_;                    // Of the lane itself, which is then closed.
  bool has_stalled_sending_ = false;  // The one failure of which the client can still be told.
};

// The shapes of call on a lane. Unlike a reactor, it runs from start to end on the lane's own
// thread, so a small call passes through no other. Each Serve gives the status that ends the call.
class LaneCall final : AnyCall {
 public:
  LaneCall(Session& session, const google::protobuf::Descriptor& request_type)
      : AnyCall(session.runtime_, session, request_type), session_(session), lane_(session.lane_) {}

  template <typename Request, typename Response>
  absl::Status Serve(Handler<Request, Response> given) {
    const auto handler = ForCaller(given, [&] { return session_.rights_ == Rights::kReadWrite; });
    // This thread's heap is full of the holes that its uploads left, which makes malloc slow for a
    // request with many keys.
    google::protobuf::Arena arena;
    Request& request = *google::protobuf::Arena::Create<Request>(&arena);
    Response response;
    absl::Status status = Begin(request, nullptr);
    const auto answer = [&] { return Assign(response, handler(runtime().context, request)); };
    if (status.ok())
      status = InTurnHere(TargetOf(request), [&] { return RunOnce(response, answer); });
    return Reply(status, SubjectOf(request), response);
  }

  template <typename Request, typename Response>
  absl::Status Serve(Handler<Request, Blocking<Response>> handler) {
    Request request;
    Response response;
    absl::Status status = Begin(request, &runtime().quotas.waiters);
    const auto make = [&] { return handler(runtime().context, request); };
    const auto reply_early = [&] { ReplyEarly(request.name(), response); };
    if (status.ok()) status = Block(request.name(), response, make, reply_early);
    return session_.has_sent_end_ ? status : Reply(status, request.name(), response);
  }

  template <typename Request, typename Response>
  absl::Status Serve(Handler<Request, Producer<Response>> handler) {
    Request request;
    Producer<Response> producer;
    absl::Status status = Begin(request, &runtime().quotas.downloads);
    const auto start = [&] {
      return Run([&] { return Assign(producer, handler(runtime().context, request)); });
    };
    if (status.ok()) status = IsHeavy(request) ? OnWorker(start) : start();
    return Account(status.ok() ? Download(std::move(producer)) : status, SubjectOf(request));
  }

  template <typename Request, typename Response>
  absl::Status Serve(Handler<Request, Blocking<Producer<Response>>> handler) {
    Request request;
    Producer<Response> producer;
    absl::Status status = Begin(request, &runtime().quotas.waiters);
    if (status.ok())
      status =
          Block(SubjectOf(request), producer, [&] { return handler(runtime().context, request); });
    if (status.ok()) status = MoveTo(runtime().quotas.downloads);
    return Account(status.ok() ? Download(std::move(producer)) : status, SubjectOf(request));
  }

  template <typename Request, typename Response>
  absl::Status Serve(Handler<Request, Upload<Response>> handler) {
    return ServeUpload<Response>(
        handler, [&](std::string_view name, Response& response, const auto& commit) {
          return InTurnHere(
              name, [&] { return RunOnce(response, [&] { return Assign(response, commit()); }); });
        });
  }

  template <typename Request, typename Response>
  absl::Status Serve(Handler<Request, Upload<Blocking<Response>>> handler) {
    return ServeUpload<Response>(
        handler, [&](std::string_view name, Response& response, const auto& commit) {
          TD_RETURN_IF_ERROR(MoveTo(runtime().quotas.waiters));
          return Block(name, response, commit);
        });
  }

 private:
  template <typename Target>
  static absl::Status Assign(Target& target, absl::StatusOr<Target> outcome) {
    TD_ASSIGN_OR_RETURN(target, std::move(outcome));
    return absl::OkStatus();
  }

  // Whether it runs kernels that are worth a worker's threads. A lane's thread has no helpers.
  template <typename Request>
  static bool IsHeavy(const Request& request) {
    if constexpr (requires { request.has_padding(); }) return request.has_padding();
    return std::is_same_v<Request, v1::GroupByRequest>;
  }

  template <typename Request>
  absl::Status Begin(Request& request, Quota* quota) {
    TD_RETURN_IF_ERROR(Admit(quota));
    TD_RETURN_IF_ERROR(ReceiveInto(request));
    return session_.has_more_messages_ ? Malformed("this method takes one message")
                                       : absl::OkStatus();
  }

  template <typename Request>
  absl::Status ReceiveInto(Request& request) {
    TD_ASSIGN_OR_RETURN(const std::string_view bytes, session_.ReceiveMessage());
    grpc::Slice slice(bytes.data(), bytes.size(), grpc::Slice::STATIC_SLICE);
    return Parse(grpc::ByteBuffer(&slice, 1), request);
  }

  template <typename Response>
  absl::Status Reply(absl::Status status, std::string_view subject, Response& response) {
    if (status.ok() && MustAwaitSync()) status = AwaitSync();
    if (status.ok())
      session_.failure_.Update(SendMessage(lane_, Lane::Kind::kMessage, response).status());
    return Account(status, subject, &response);
  }

  template <typename Response>
  absl::Status Download(Producer<Response> producer) {
    const auto watch = WatchClient([&] {
      if (producer.pause) producer.pause();
    });
    Response response;  // Reused, so that a message with many keys takes the memory of the last.
    for (bool more = true; more; response.Clear()) {
      TD_RETURN_IF_ERROR(Run([&] { return Assign(more, producer.next(response)); }));
      const absl::StatusOr<size_t> sent = SendMessage(lane_, Lane::Kind::kMessage, response);
      // A status could only follow the frame that has been cut off.
      session_.failure_.Update(sent.status());
      TD_RETURN_IF_ERROR(sent.status());
      method().CountSent(*sent);
    }
    session_.free_after_reply_ = std::make_shared<Producer<Response>>(std::move(producer));
    return absl::OkStatus();
  }

  template <typename Response, typename Request, typename Outcome, typename Finish>
  absl::Status ServeUpload(Handler<Request, Upload<Outcome>> handler, const Finish& finish) {
    Request first;
    Response response;
    absl::Status status = Admit(&runtime().quotas.uploads);
    if (status.ok()) status = ReceiveInto(first);
    const std::string name(SubjectOf(first));
    if (!status.ok() || Recall(response)) return Reply(status, name, response);

    // All that it holds is freed before the reply.
    status = [&]() -> absl::Status {
      std::optional<Upload<Outcome>> upload;
      const absl::Status received = Run([&]() -> absl::Status {
        TD_ASSIGN_OR_RETURN(Upload<Outcome> begun, handler(runtime().context, first));
        if (begun.source.is_none()) {
          TD_ASSIGN_OR_RETURN(begun.source, ReceiveValue(first, begun.device));
        } else if (session_.has_more_messages_) {
          return Malformed("an upload with a source has only one message");
        }
        KeepValueForLog(begun.source, begun.device);
        upload = std::move(begun);
        return absl::OkStatus();
      });
      if (upload)
        return finish(name, response, [&, &own = *upload] {
          return std::move(own.commit)(std::exchange(own.source, {}));
        });
      // As in UploadReactor: a refusal waits for an earlier attempt, which may have caused it.
      return InTurnHere(name, [&] { return Recall(response) ? absl::OkStatus() : received; });
    }();
    return Reply(status, name, response);
  }

  template <typename Request>
  absl::StatusOr<Value> ReceiveValue(Request& request, c10::Device device) {
    ValueReader reader(device);
    const auto watch = WatchClient([&] { reader.Pause(); });
    while (true) {
      if (request.has_value()) TD_RETURN_IF_ERROR(reader.Add(*request.mutable_value()));
      method().CountReceived(lane_.payload_left());
      TD_RETURN_IF_ERROR(ReadPayloadInto(reader, lane_));
      if (!session_.has_more_messages_) return reader.Finish();
      TD_RETURN_IF_ERROR(ReceiveInto(request));
    }
  }

  // `on_success` runs on the thread that ends the wait, before this one goes on.
  template <typename Response, typename Make>
  absl::Status Block(
      std::string_view name, Response& response, const Make& make,
      absl::FunctionRef<void()> on_success = [] {}) {
    Pending pending;
    const auto blocked = std::make_shared<BlockedCall<Response>>(
        static_cast<const AnyCall&>(*this), response, [&](const absl::Status& status) {
          if (status.ok()) on_success();
          pending.End(status);
        });
    const auto begin = [&, blocked] {
      Blocking<Response> work;
      const absl::Status status = Run([&] { return Assign(work, make()); });
      if (status.ok()) return blocked->Start(name, std::move(work));
      if constexpr (std::is_base_of_v<google::protobuf::Message, Response>) {
        if (Recall(response)) return pending.End(absl::OkStatus());
      }
      pending.End(status);
    };
    WhenLogHasRoom([this, name, begin] { runtime().write_queues.Run(name, begin); });
    return Await(pending, [&] { blocked->Cancel(); });
  }

  // Work that may end on another thread.
  struct Pending {
    void End(const absl::Status& outcome) {
      status = outcome;
      has_ended.Notify();
    }

    absl::Status status;
    absl::Notification has_ended;
  };

  // Ends a call that has waited, from the thread whose write it waited for. Waking the lane's own
  // first would be a good part of the delay. That thread has a name's turn, so this never blocks,
  // and does nothing if it might.
  void ReplyEarly(std::string_view name, const google::protobuf::Message& response);

  // These four wait for their step, and meanwhile tell the client that the server lives.
  absl::Status InTurnHere(std::string_view name, Step step);
  absl::Status OnWorker(Step step);
  absl::Status AwaitSync();
  absl::Status Await(Pending& pending, absl::FunctionRef<void()> on_client_gone);

  // While the outcome lives, `pause` is called if the client is slow, and the transfer fails once
  // it has been idle for too long.
  std::shared_ptr<void> WatchClient(std::function<void()> pause);

  Session& session_;
  Lane& lane_;
  absl::Mutex sending_mu_;  // While a call waits, it guards the session and the lane's output.
};

}  // namespace tdserve
