#pragma once

#include <memory>
#include <string>
#include <utility>

#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>
#include <grpcpp/alarm.h>
#include <grpcpp/support/server_callback.h>

#include "server/rpc/call.h"

namespace tdserve {

// What drives a Blocking call. It holds no thread while it is on its name's
// waitlist. Every attempt and the end run in the name's turn, so they never overlap.
template <typename Response>
class BlockedCall : public std::enable_shared_from_this<BlockedCall<Response>> {
 public:
  using Finish = absl::AnyInvocable<void(const absl::Status&) &&>;

  // `finish` is called once after Start. Nothing touches `call` or `response` after it.
  BlockedCall(const AnyCall& call, Response& response, Finish finish)
      : call_(call), response_(response), finish_(std::move(finish)) {}

  // In the name's turn.
  void Start(std::string_view name, Blocking<Response> work) {
    work_ = std::move(work);
    {
      const absl::MutexLock lock(mu_);
      name_ = name;
      is_under_way_ = true;
    }
    if (Attempt()) return;
    if (work_.timeout == absl::ZeroDuration()) return TimeOut();
    call_.NoteWaiting();
    const std::shared_ptr<BlockedCall> self = this->shared_from_this();
    place_ = waitlists().Add(name_, [self] { self->Attempt(); });
    if (work_.timeout == absl::InfiniteDuration()) return;
    alarm_.Set(absl::ToChronoTime(absl::Now() + work_.timeout),
               [weak = this->weak_from_this()](bool fired) {
                 if (const auto alive = fired ? weak.lock() : nullptr)
                   alive->InNextTurn(&BlockedCall::TimeOut);
               });
  }

  // From any thread. Before Start it does nothing, since the first attempt sees the cancellation.
  void Cancel() { InNextTurn(&BlockedCall::EndAsCancelled); }

 private:
  Waitlists& waitlists() const { return call_.runtime().store.waitlists(); }

  bool IsUnderWay() ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    return is_under_way_;
  }

  void InNextTurn(void (BlockedCall::*step)()) ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    if (!is_under_way_) return;
    call_.Post([self = this->shared_from_this(), step, &queues = call_.runtime().write_queues] {
      queues.Run(self->name_, [self, step] {
        if (self->IsUnderWay()) ((*self).*step)();
      });
    });
  }

  // A streamed reply is not kept for retries.
  static constexpr bool kIsMessage = std::is_base_of_v<google::protobuf::Message, Response>;

  bool Recall() const {
    if constexpr (kIsMessage) {
      return call_.Recall(response_);
    } else {
      return false;
    }
  }

  absl::Status RunOnce(AnyCall::Step step) const {
    if constexpr (kIsMessage) {
      return call_.RunOnce(response_, step);
    } else {
      return call_.Run(step);
    }
  }

  // Returns whether the call has ended.
  bool Attempt() {
    // An earlier attempt of this call may have taken the very rows that this one would wait for.
    absl::Status status;
    if (!Recall()) {
      typename Blocking<Response>::Commit commit;
      status = call_.Run([&]() -> absl::Status {
        TD_ASSIGN_OR_RETURN(commit, work_.prepare());
        return absl::OkStatus();
      });
      if (status.ok() && !commit) return false;
      if (status.ok()) {
        status = RunOnce([&]() -> absl::Status {
          TD_ASSIGN_OR_RETURN(response_, std::move(commit)());
          return absl::OkStatus();
        });
      }
    }
    End(status);
    return true;
  }

  // One more attempt, because a lease or a group's timeout may just have run out.
  void TimeOut() {
    if (Attempt()) return;
    End(absl::DeadlineExceededError(absl::StrCat("timed out after ",
                                                 absl::FormatDuration(work_.timeout), ": ",
                                                 work_.describe_shortfall())));
  }

  void EndAsCancelled() { End(absl::CancelledError("the call was cancelled")); }

  void End(const absl::Status& status) {
    const std::shared_ptr<BlockedCall> self = this->shared_from_this();  // Its owners let go below.
    {
      const absl::MutexLock lock(mu_);
      is_under_way_ = false;
    }
    waitlists().Remove(name_, place_);
    work_ = {};
    std::move(finish_)(status);
  }

  const AnyCall& call_;
  Response& response_;
  Finish finish_;
  Blocking<Response> work_;
  std::string name_;    // Set once, before `is_under_way_`.
  uint64_t place_ = 0;  // On the waitlist.
  grpc::Alarm alarm_;

  absl::Mutex mu_;
  bool is_under_way_ ABSL_GUARDED_BY(mu_) = false;
};

// A unary call whose handler gives a Blocking write.
template <typename Request, typename Response>
class BlockingReactor final : public grpc::ServerUnaryReactor, ServerCall {
 public:
  BlockingReactor(const Runtime& runtime, grpc::CallbackServerContext& context,
                  Handler<Request, Blocking<Response>> handler, const grpc::ByteBuffer& bytes,
                  Response& response)
      : ServerCall(runtime, context, *Request::descriptor()),
        response_(response),
        blocked_(std::make_shared<BlockedCall<Response>>(
            call(), response, [this](const absl::Status& status) { End(status); })) {
    if (const absl::Status admitted = Admit(&runtime.quotas.waiters); !admitted.ok()) {
      End(admitted);
      return;
    }
    Post([this, handler, &bytes] {
      if (const absl::Status parsed = Parse(bytes, request_); !parsed.ok()) return End(parsed);
      InTurn(request_.name(), [this, handler] { Begin(handler); });
    });
  }

 private:
  void OnCancel() override { blocked_->Cancel(); }
  void OnDone() override { delete this; }

  void Begin(Handler<Request, Blocking<Response>> handler) {
    Blocking<Response> work;
    const absl::Status status = Run([&]() -> absl::Status {
      TD_ASSIGN_OR_RETURN(work, handler(runtime().context, request_));
      return absl::OkStatus();
    });
    if (!status.ok()) return End(Recall(response_) ? absl::OkStatus() : status);
    // A copy, because the call may end, and this reactor go, before Start returns.
    std::shared_ptr(blocked_)->Start(request_.name(), std::move(work));
  }

  void End(const absl::Status& status) {
    WhenDurable(status, [this](const absl::Status& outcome) {
      Finish(Conclude(outcome, request_.name(), &response_));
    });
  }

  Request request_;
  Response& response_;
  const std::shared_ptr<BlockedCall<Response>> blocked_;
};

}  // namespace tdserve
