#pragma once

#include <memory>

#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>
#include <grpcpp/alarm.h>

#include "server/rpc/reactors.h"

namespace tdserve {

// A unary call that waits for a name to reach a state. It holds no thread meanwhile: it is either
// parked in the store, or has one task on the pool, and whoever unparks it posts the next.
template <typename Request, typename Response>
class WaitingReactor final : public grpc::ServerUnaryReactor,
                             public std::enable_shared_from_this<WaitingReactor<Request, Response>>,
                             ServerCall {
 public:
  static grpc::ServerUnaryReactor* Start(const Runtime& runtime,
                                         grpc::CallbackServerContext& context,
                                         Handler<Request, Awaited<Response>> handler,
                                         const grpc::ByteBuffer& bytes, Response& response) {
    const std::shared_ptr<WaitingReactor> reactor(new WaitingReactor(runtime, context, response));
    reactor->self_ = reactor;
    if (const absl::Status admitted = reactor->Admit(&runtime.quotas.waiters); !admitted.ok()) {
      reactor->Finish(reactor->Conclude(admitted, {}));
    } else {
      reactor->Post([reactor, handler, &bytes] { reactor->Begin(handler, bytes); });
    }
    return reactor.get();
  }

 private:
  WaitingReactor(const Runtime& runtime, grpc::CallbackServerContext& context, Response& response)
      : ServerCall(runtime, context, *Request::descriptor()), response_(response) {}

  void OnCancel() override { GiveUp(absl::CancelledError("the call was cancelled")); }
  void OnDone() override { std::exchange(self_, nullptr); }

  void Begin(Handler<Request, Awaited<Response>> handler, const grpc::ByteBuffer& bytes) {
    if (const absl::Status parsed = Parse(bytes, request_); !parsed.ok()) return End(parsed);
    const absl::Status status = Run([&]() -> absl::Status {
      TD_ASSIGN_OR_RETURN(awaited_, handler(runtime().context, request_));
      return absl::OkStatus();
    });
    if (!status.ok()) return End(status);
    if (request_.has_timeout_ms()) {
      const absl::Duration timeout = absl::Milliseconds(request_.timeout_ms());
      const absl::Status timed_out = absl::DeadlineExceededError(absl::StrCat(
          "timed out after ", absl::FormatDuration(timeout), " waiting for ", awaited_.goal));
      alarm_.Set(absl::ToChronoTime(absl::Now() + timeout),
                 [weak = this->weak_from_this(), timed_out](bool fired) {
                   if (const auto self = fired ? weak.lock() : nullptr) self->GiveUp(timed_out);
                 });
    }
    NoteWaiting();
    Park();
  }

  void Park() {
    const std::shared_ptr<WaitingReactor> self =
        this->shared_from_this();  // Once parked, it may end.
    Response earlier;
    const uint64_t id =
        runtime().store.Await(request_.name(), awaited_.condition, [self](Version version) {
          // A take works on the newest version. Holding this one would keep the rows that those
          // ahead of it take.
          if (self->awaited_.condition.takes_rows) version = {};
          self->Post([self, version = std::move(version)]() mutable {
            self->InTurn(self->request_.name(), self->awaited_.also_writes,
                         [self, version = std::move(version)] { self->Attempt(version); });
          });
        });
    // An earlier attempt may have taken the very rows that this one would wait for.
    const bool answered = Recall(earlier);
    const absl::MutexLock lock(mu_);
    wait_id_ = std::max(wait_id_, id);
    if (answered || !given_up_.ok()) Unpark();
  }

  void GiveUp(const absl::Status& cause) {
    const absl::MutexLock lock(mu_);
    given_up_.Update(cause);
    Unpark();
  }

  void Unpark() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    // Before it has first parked, a worker may still be parsing the request.
    if (ended_ || wait_id_ == 0 || !runtime().store.CancelWait(request_.name(), wait_id_)) return;
    Post([this, cause = given_up_] {
      if (!absl::IsDeadlineExceeded(cause))
        return End(cause.ok() ? absl::AbortedError("its outcome has expired") : cause);
      End(absl::DeadlineExceededError(
          absl::StrCat(cause.message(), "; ",
                       runtime().store.DescribeShortfall(request_.name(), awaited_.condition))));
    });
  }

  void Attempt(const Version& version) {
    bool too_late = false;
    const absl::Status status = RunOnce(response_, [&]() -> absl::Status {
      TD_ASSIGN_OR_RETURN(std::optional<Response> response, awaited_.attempt(version));
      too_late = !response;
      if (too_late) return absl::AbortedError("another call was first");
      response_ = *std::move(response);
      return absl::OkStatus();
    });
    if (awaited_.condition.takes_rows) runtime().store.PassOn(request_.name());
    too_late ? Park() : End(status);
  }

  void End(const absl::Status& status) {
    {
      const absl::MutexLock lock(mu_);
      ended_ = true;
    }
    WhenDurable(status.ok() || Recall(response_) ? absl::OkStatus() : status,
                [this](const absl::Status& outcome) {
                  Finish(Conclude(outcome, request_.name(), &response_));
                });
  }

  Request request_;
  Response& response_;
  Awaited<Response> awaited_;
  grpc::Alarm alarm_;
  std::shared_ptr<WaitingReactor> self_;  // Until gRPC is done with it.

  absl::Mutex mu_;
  uint64_t wait_id_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status given_up_ ABSL_GUARDED_BY(mu_);
  bool ended_ ABSL_GUARDED_BY(mu_) = false;  // After which the server may be gone.
};

}  // namespace tdserve
