#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <grpcpp/support/server_callback.h>

#include "proto/codec/value_stream.h"
#include "server/rpc/blocked_call.h"
#include "server/rpc/stream_watch.h"

// The shapes of RPC on gRPC's callback API. Each has at most one read, write or task outstanding.
// All work runs on the pool, and so does dropping whatever may wait for the device. A reactor is
// freed in OnDone, so nothing may touch it after its Finish.

namespace tdserve {

template <typename Request, typename Response>
class UnaryReactor final : public grpc::ServerUnaryReactor, ServerCall {
 public:
  UnaryReactor(const Runtime& runtime, grpc::CallbackServerContext& context,
               Handler<Request, Response> handler, const grpc::ByteBuffer& bytes,
               Response& response)
      : ServerCall(runtime, context, *Request::descriptor()),
        handler_(handler),
        response_(response) {
    if (const absl::Status admitted = Admit(); !admitted.ok()) {
      End(admitted);
      return;
    }
    Post([this, &bytes] {
      if (const absl::Status parsed = Parse(bytes, request_); !parsed.ok()) return End(parsed);
      InTurn(TargetOf(request_), [this] { End(RunOnce(response_, [&] { return Answer(); })); });
    });
  }

 private:
  void OnDone() override { delete this; }

  absl::Status Answer() {
    TD_ASSIGN_OR_RETURN(response_, handler_(runtime().context, request_));
    return absl::OkStatus();
  }

  void End(const absl::Status& status) {
    WhenDurable(status, [this](const absl::Status& outcome) {
      Finish(Conclude(outcome, SubjectOf(request_), &response_));
    });
  }

  Handler<Request, Response> handler_;
  Request request_;
  Response& response_;
};

// It waits for another thread without holding a worker.
template <typename Request, typename Response>
class DeferredReactor final : public grpc::ServerUnaryReactor, ServerCall {
 public:
  DeferredReactor(const Runtime& runtime, grpc::CallbackServerContext& context,
                  Handler<Request, Deferred<Response>> handler, const grpc::ByteBuffer& bytes,
                  Response& response)
      : ServerCall(runtime, context, *Request::descriptor()), response_(response) {
    if (const absl::Status admitted = Admit(&runtime.quotas.waiters); !admitted.ok()) {
      End(admitted);
      return;
    }
    Post([this, handler, &bytes] { Begin(handler, bytes); });
  }

 private:
  void OnDone() override { delete this; }

  void Begin(Handler<Request, Deferred<Response>> handler, const grpc::ByteBuffer& bytes) {
    Deferred<Response> work;
    const absl::Status status = Run([&]() -> absl::Status {
      TD_RETURN_IF_ERROR(Parse(bytes, request_));
      TD_ASSIGN_OR_RETURN(work, handler(runtime().context, request_));
      return absl::OkStatus();
    });
    if (!status.ok()) return End(status);
    std::move(work.start)([this](const absl::StatusOr<Response>& outcome) { End(outcome); });
  }

  void End(const absl::StatusOr<Response>& outcome) {
    if (outcome.ok()) response_ = *outcome;
    Finish(Conclude(outcome.status(), SubjectOf(request_), &response_));
  }

  Request request_;
  Response& response_;
};

// `Outcome` is the Producer, or a Blocking call that gives it.
template <typename Request, typename Response, typename Outcome = Producer<Response>>
class DownloadReactor final : public grpc::ServerWriteReactor<Response>, StreamingCall {
 public:
  DownloadReactor(const Runtime& runtime, grpc::CallbackServerContext& context,
                  Handler<Request, Outcome> handler, const grpc::ByteBuffer& bytes)
      : StreamingCall(runtime, context, *Request::descriptor()), handler_(handler) {
    if (const absl::Status admitted =
            Admit(kMayBlock ? &runtime.quotas.waiters : &runtime.quotas.downloads);
        !admitted.ok()) {
      End(admitted);
      return;
    }
    if constexpr (kMayBlock) {
      // Its client is not the idle one while it waits, so the watch starts only afterwards.
      blocked_ = std::make_shared<BlockedCall<Producer<Response>>>(
          call(), producer_, [this](const absl::Status& status) {
            const absl::Status begun =
                status.ok() ? MoveTo(this->runtime().quotas.downloads) : status;
            if (!begun.ok()) return End(begun);
            Watch();
            PostStep([this] { WriteNext(); });
          });
      Post([this, &bytes] {
        if (const absl::Status parsed = Parse(bytes, request_); !parsed.ok()) return End(parsed);
        this->runtime().write_queues.Run(SubjectOf(request_), [this] { Block(); });
      });
    } else {
      Watch();
      PostStep([this, &bytes] {
        const absl::Status status = Run([&] { return Begin(bytes); });
        status.ok() ? WriteNext() : End(status);
      });
    }
  }

 private:
  static constexpr bool kMayBlock = !std::is_same_v<Outcome, Producer<Response>>;

  absl::Status Begin(const grpc::ByteBuffer& bytes) {
    TD_RETURN_IF_ERROR(Parse(bytes, request_));
    TD_ASSIGN_OR_RETURN(producer_, handler_(runtime().context, request_));
    return absl::OkStatus();
  }

  void Block() {
    Outcome work;
    const absl::Status status = Run([&]() -> absl::Status {
      TD_ASSIGN_OR_RETURN(work, handler_(runtime().context, request_));
      return absl::OkStatus();
    });
    if (!status.ok()) return End(status);
    // A copy, because the call may end, and this reactor go, before Start returns.
    std::shared_ptr(blocked_)->Start(SubjectOf(request_), std::move(work));
  }

  void OnCancel() override {
    if (blocked_) blocked_->Cancel();
  }
  void OnWriteDone(bool ok) override {
    PostStep([this, ok] { ok ? WriteNext() : End(broken_); });
  }
  void OnDone() override {
    Detach();
    delete this;
  }

  void Pause() override {
    if (producer_.pause) producer_.pause();
  }
  // A status could only follow the message that the client does not read.
  void TimeOut(const absl::Status& cause) override {
    broken_ = cause;
    Cancel();
  }

  void WriteNext() {
    response_.Clear();
    bool more = false;
    const absl::Status status = Run([&]() -> absl::Status {
      TD_ASSIGN_OR_RETURN(more, producer_.next(response_));
      return absl::OkStatus();
    });
    if (!status.ok()) return End(status);
    const size_t bytes = response_.ByteSizeLong();
    NoteProgress(bytes);
    method().CountSent(bytes);
    if (more) return this->StartWrite(&response_);
    producer_ = {};
    this->StartWriteAndFinish(&response_, {}, Conclude(status, {}));
  }

  void End(const absl::Status& status) {
    producer_ = {};
    this->Finish(Conclude(status, SubjectOf(request_)));
  }

  Handler<Request, Outcome> handler_;
  Request request_;
  Producer<Response> producer_;
  Response response_;
  absl::Status broken_ = absl::CancelledError();
  std::shared_ptr<BlockedCall<Producer<Response>>> blocked_;  // Null unless it may block.
};

// `Outcome` is the response, or a Blocking write that gives it.
template <typename Request, typename Response, typename Outcome = Response>
class UploadReactor final : public grpc::ServerReadReactor<Request>, StreamingCall {
 public:
  UploadReactor(const Runtime& runtime, grpc::CallbackServerContext& context,
                Handler<Request, Upload<Outcome>> handler, Response& response)
      : StreamingCall(runtime, context, *Request::descriptor()),
        handler_(handler),
        response_(response) {
    if constexpr (kMayBlock) {
      blocked_ = std::make_shared<BlockedCall<Response>>(
          call(), response, [this](const absl::Status& status) { Reply(status); });
    }
    if (const absl::Status admitted = Admit(&runtime.quotas.uploads); !admitted.ok()) {
      this->Finish(Conclude(admitted, {}));
      return;
    }
    this->StartRead(&request_);  // gRPC holds it back until this reactor has been returned.
    Watch();
  }

 private:
  static constexpr bool kMayBlock = !std::is_same_v<Outcome, Response>;

  void OnCancel() override {
    if (blocked_) blocked_->Cancel();
  }
  // A broken stream ends just as a finished one does; the reader knows the declared length.
  void OnReadDone(bool ok) override {
    PostStep([this, ok] {
      if (!commit_ && Recall(response_)) return End(absl::OkStatus());
      const absl::Status status = Run([&] { return ok ? Consume() : Assemble(); });
      if (status.ok()) return ok ? this->StartRead(&request_) : CommitInTurn();
      RefuseInTurn(status);
    });
  }
  void OnDone() override {
    Detach();
    delete this;
  }

  void Pause() override {
    if (reader_) reader_->Pause();
  }
  void TimeOut(const absl::Status& cause) override { End(cause); }

  absl::Status Consume() {
    const size_t bytes = request_.ByteSizeLong();
    NoteProgress(bytes);
    method().CountReceived(bytes);
    if (!value_.is_none()) return Malformed("an upload with a source has only one message");
    if (!reader_) {
      subject_ = SubjectOf(request_);
      KeepForLog(request_);
      TD_ASSIGN_OR_RETURN(Upload<Outcome> upload, handler_(runtime().context, request_));
      commit_ = std::move(upload.commit);
      device_ = upload.device;
      value_ = std::move(upload.source);
      if (!value_.is_none()) return absl::OkStatus();
      reader_ = std::make_unique<ValueReader>(upload.device);
    }
    const absl::Status status = reader_->Add(*request_.mutable_value());
    request_.Clear();
    return status;
  }

  absl::Status Assemble() {
    if (!value_.is_none()) return absl::OkStatus();
    if (!reader_) return Malformed("the upload has no messages");
    TD_ASSIGN_OR_RETURN(value_, reader_->Finish());
    reader_.reset();
    return absl::OkStatus();
  }

  void CommitInTurn() {
    Close();  // It no longer waits for its client, so the watch must not time it out.
    InTurn(subject_, [this] { Commit(); });
  }

  void Commit() {
    KeepValueForLog(value_, device_);
    if constexpr (kMayBlock) {
      Outcome work;
      // As an upload it could keep out the very writes that it waits for.
      absl::Status status = MoveTo(runtime().quotas.waiters);
      if (status.ok()) status = Run(CommitInto(work));
      if (!status.ok()) return Reply(Recall(response_) ? absl::OkStatus() : status);
      // A copy, because the call may end, and this reactor go, before Start returns.
      std::shared_ptr(blocked_)->Start(subject_, std::move(work));
    } else {
      Reply(RunOnce(response_, CommitInto(response_)));
    }
  }

  std::function<absl::Status()> CommitInto(Outcome& outcome) {
    return [this, &outcome]() -> absl::Status {
      TD_ASSIGN_OR_RETURN(outcome, std::move(commit_)(std::exchange(value_, {})));
      return absl::OkStatus();
    };
  }

  // It may have failed only because of an earlier attempt, which holds its memory while it is
  // parked or has just been applied. A refusal promises that nothing changes, so it waits for that
  // one.
  void RefuseInTurn(const absl::Status& cause) {
    Close();
    reader_.reset();
    InTurn(subject_, [this, cause] { Reply(Recall(response_) ? absl::OkStatus() : cause); });
  }

  void End(const absl::Status& status) {
    Close();
    Reply(status);
  }

  void Reply(const absl::Status& status) {
    reader_.reset();
    value_ = {};
    commit_ = nullptr;  // It may be the last to hold a deleted queue.
    WhenDurable(status, [this](const absl::Status& outcome) {
      this->Finish(Conclude(outcome, subject_, &response_));
    });
  }

  Handler<Request, Upload<Outcome>> handler_;
  Response& response_;
  Request request_;
  std::string subject_;
  std::unique_ptr<ValueReader> reader_;
  Value value_;                     // From the last message until its turn comes.
  c10::Device device_ = c10::kCPU;  // Of the value.
  decltype(Upload<Outcome>::commit) commit_;
  std::shared_ptr<BlockedCall<Response>> blocked_;  // Null unless it may block.
};

}  // namespace tdserve
