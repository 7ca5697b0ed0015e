#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <grpcpp/support/server_callback.h>

#include "core/errors.h"
#include "core/names.h"
#include "core/text.h"
#include "proto/transport.h"
#include "proto/value_stream.h"
#include "server/handlers.h"
#include "server/worker_pool.h"

// The three shapes of RPC on gRPC's callback API. Each has at most one read, write or task
// outstanding, so none needs a lock. All work runs on the pool, and so does dropping whatever may
// wait for the device. A reactor is freed in OnDone, so nothing may touch it after its Finish.

namespace tdserve {

// What every call needs from the server.
struct Runtime {
  Handlers& handlers;
  WorkerPool& workers;
  const MemoryBudget& budget;
};

// The tensordict that a request is about, or an empty string.
template <typename Request>
std::string_view SubjectOf(const Request& request) {
  if constexpr (requires { request.view(); }) {
    return request.view().name();
  } else if constexpr (requires { request.source(); }) {
    return request.source().name();
  } else if constexpr (requires { request.name(); }) {
    return request.name();
  } else {
    return {};
  }
}

// What the reactors share.
class Call {
 protected:
  Call(const Runtime& runtime, grpc::CallbackServerContext& context, MemoryBudget::Use use)
      : runtime_(runtime), context_(context), use_(use) {}

  Handlers& handlers() const { return runtime_.handlers; }
  void Post(WorkerPool::Task task) const { runtime_.workers.Post(std::move(task)); }

  absl::Status Admit() const {
    if (!runtime_.workers.IsFull()) return absl::OkStatus();
    return absl::UnavailableError("the server is overloaded; try again later");
  }

  // Runs `step` within the budget, unless the client has gone.
  template <typename Step>
  absl::Status Run(const Step& step) const {
    if (context_.IsCancelled()) return absl::CancelledError("the call was cancelled");
    const MemoryBudget::Scope scope(runtime_.budget, use_);
    return CatchErrors([&]() -> absl::Status { return step(); });
  }

  grpc::Status Outcome(const absl::Status& status, std::string_view subject) const {
    if (status.ok() || subject.empty()) return ToGrpc(status, context_);
    return ToGrpc(
        WithContext(status, (IsResult(subject) ? "result " : "tensordict ") + Quote(subject)),
        context_);
  }

 private:
  const Runtime& runtime_;
  grpc::CallbackServerContext& context_;
  MemoryBudget::Use use_;
};

template <typename Request, typename Result>
using Handler = absl::StatusOr<Result> (Handlers::*)(const Request&);

template <typename Request, typename Response>
class UnaryReactor final : public grpc::ServerUnaryReactor, Call {
 public:
  UnaryReactor(const Runtime& runtime, grpc::CallbackServerContext& context, MemoryBudget::Use use,
               Handler<Request, Response> handler, const Request& request, Response& response)
      : Call(runtime, context, use) {
    if (const absl::Status admitted = Admit(); !admitted.ok()) {
      Finish(Outcome(admitted, {}));
      return;
    }
    Post([this, handler, &request, &response] {
      const absl::Status status = Run([&]() -> absl::Status {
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
class DownloadReactor final : public grpc::ServerWriteReactor<Response>, Call {
 public:
  DownloadReactor(const Runtime& runtime, grpc::CallbackServerContext& context,
                  Handler<Request, Producer<Response>> handler, const Request& request)
      : Call(runtime, context, MemoryBudget::Use::kRead), handler_(handler), request_(request) {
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
class UploadReactor final : public grpc::ServerReadReactor<Request>, Call {
 public:
  UploadReactor(const Runtime& runtime, grpc::CallbackServerContext& context,
                Handler<Request, Upload<Response>> handler, Response& response)
      : Call(runtime, context, MemoryBudget::Use::kWrite), handler_(handler), response_(response) {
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
      const absl::Status status = Run([&] { return ok ? Consume() : Commit(); });
      ok&& status.ok() ? this->StartRead(&request_) : End(status);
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
