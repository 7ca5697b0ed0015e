#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <grpcpp/support/server_callback.h>

#include "proto/value_stream.h"
#include "server/call.h"

// The three shapes of RPC on gRPC's callback API. Each has at most one read, write or task
// outstanding, so none needs a lock. All work runs on the pool, and so does dropping whatever may
// wait for the device. A reactor is freed in OnDone, so nothing may touch it after its Finish.

namespace tdserve {

template <typename Request, typename Result>
using Handler = absl::StatusOr<Result> (Handlers::*)(const Request&);

template <typename Request, typename Response>
class UnaryReactor final : public grpc::ServerUnaryReactor, ServerCall {
 public:
  UnaryReactor(const Runtime& runtime, grpc::CallbackServerContext& context, MemoryBudget::Use use,
               Handler<Request, Response> handler, const Request& request, Response& response)
      : ServerCall(runtime, context, use) {
    if (const absl::Status admitted = Admit(); !admitted.ok()) {
      Finish(Outcome(admitted, {}));
      return;
    }
    Post([this, handler, &request, &response] {
      const absl::Status status = RunOnce(response, [&]() -> absl::Status {
        TD_ASSIGN_OR_RETURN(response, (handlers().*handler)(request));
        return absl::OkStatus();
      });
      Finish(Outcome(status, SubjectOf(request)));
    });
  }

 private:
  void OnDone() override { delete this; }
};

template <typename Request, typename Response>
class DownloadReactor final : public grpc::ServerWriteReactor<Response>, ServerCall {
 public:
  DownloadReactor(const Runtime& runtime, grpc::CallbackServerContext& context,
                  Handler<Request, Producer<Response>> handler, const Request& request)
      : ServerCall(runtime, context, MemoryBudget::Use::kRead),
        handler_(handler),
        request_(request) {
    if (const absl::Status admitted = Admit(); !admitted.ok()) {
      End(admitted);
      return;
    }
    Post([this] { WriteNext(); });
  }

 private:
  void OnWriteDone(bool ok) override {
    Post([this, ok] { ok ? WriteNext() : End(absl::CancelledError("the client has gone")); });
  }
  void OnDone() override { delete this; }

  void WriteNext() {
    response_.Clear();
    bool more = false;
    const absl::Status status = Run([&]() -> absl::Status {
      if (!producer_) {
        TD_ASSIGN_OR_RETURN(producer_, (handlers().*handler_)(request_));
      }
      TD_ASSIGN_OR_RETURN(more, producer_(response_));
      return absl::OkStatus();
    });
    if (!status.ok()) return End(status);
    if (more) return this->StartWrite(&response_);
    producer_ = nullptr;
    this->StartWriteAndFinish(&response_, {}, grpc::Status::OK);
  }

  void End(const absl::Status& status) {
    producer_ = nullptr;
    this->Finish(Outcome(status, SubjectOf(request_)));
  }

  Handler<Request, Producer<Response>> handler_;
  const Request& request_;
  Producer<Response> producer_;
  Response response_;
};

template <typename Request, typename Response>
class UploadReactor final : public grpc::ServerReadReactor<Request>, ServerCall {
 public:
  UploadReactor(const Runtime& runtime, grpc::CallbackServerContext& context,
                Handler<Request, Upload<Response>> handler, Response& response)
      : ServerCall(runtime, context, MemoryBudget::Use::kWrite),
        handler_(handler),
        response_(response) {
    if (const absl::Status admitted = Admit(); !admitted.ok()) {
      End(admitted);
      return;
    }
    this->StartRead(&request_);
  }

 private:
  // A broken stream ends just as a finished one does; the reader knows the declared length.
  void OnReadDone(bool ok) override {
    Post([this, ok] {
      if (!reader_ && Recall(response_)) return End(absl::OkStatus());
      if (!ok) return End(RunOnce(response_, [&] { return Commit(); }));
      const absl::Status status = Run([&] { return Consume(); });
      if (status.ok()) return this->StartRead(&request_);
      // It may have failed only because an earlier attempt has just been applied.
      End(Recall(response_) ? absl::OkStatus() : status);
    });
  }
  void OnDone() override { delete this; }

  absl::Status Consume() {
    if (!reader_) {
      subject_ = SubjectOf(request_);
      TD_ASSIGN_OR_RETURN(Upload<Response> upload, (handlers().*handler_)(request_));
      reader_ = std::make_unique<ValueReader>(upload.device);
      commit_ = std::move(upload.commit);
    }
    const absl::Status status = reader_->Add(*request_.mutable_value());
    request_.Clear();
    return status;
  }

  absl::Status Commit() {
    if (!reader_) return Malformed("the upload has no messages");
    TD_ASSIGN_OR_RETURN(Value value, reader_->Finish());
    TD_ASSIGN_OR_RETURN(response_, std::move(commit_)(std::move(value)));
    return absl::OkStatus();
  }

  void End(const absl::Status& status) {
    reader_.reset();
    this->Finish(Outcome(status, subject_));
  }

  Handler<Request, Upload<Response>> handler_;
  Response& response_;
  Request request_;
  std::string subject_;
  std::unique_ptr<ValueReader> reader_;
  decltype(Upload<Response>::commit) commit_;
};

}  // namespace tdserve
