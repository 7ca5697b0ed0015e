#include "server/rpc/call.h"

#include <absl/strings/numbers.h>
#include <absl/time/clock.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "core/base/names.h"
#include "core/base/text.h"
#include "proto/files/checksum.h"
#include "proto/rpc/methods.h"
#include "proto/rpc/transport.h"

namespace tdserve {
namespace {

using handlers::kMaxIdBytes;

absl::Status Overloaded() {
  return absl::UnavailableError("the server is overloaded (--max-queued-calls); try again later");
}

bool ConcernsTheOperator(const absl::Status& status) {
  return absl::IsInternal(status) || absl::IsResourceExhausted(status) ||
         absl::IsUnavailable(status) || absl::IsUnauthenticated(status) ||
         absl::IsPermissionDenied(status);
}

}  // namespace

AnyCall::AnyCall(const Runtime& runtime, const Exchange& exchange,
                 const google::protobuf::Descriptor& request_type)
    : runtime_(runtime),
      exchange_(exchange),
      rules_(RulesOf(MethodOf(request_type))),
      method_(runtime.metrics.MethodOf(request_type)),
      workers_(rules_.keeps_alive() ? runtime.upkeep : runtime.workers),
      start_(absl::Now()),
      request_id_(rules_.applies_once() ? exchange.Header(kRequestIdHeader) : ""),
      is_for_queue_(request_type.file() == v1::QueueSettings::descriptor()->file()) {}

absl::Status AnyCall::Admit(Quota* quota) {
  TD_ASSIGN_OR_RETURN(rights_, exchange_.RightsOfClient());
  if (request_id_.size() > kMaxIdBytes)
    return Malformed("the request id has more than ", kMaxIdBytes, " characters");
  const bool only_reads =
      rules_.needs() == v1::RIGHTS_READ || rules_.needs() == v1::RIGHTS_WRITE_IF_INPLACE ||
      (rules_.needs() == v1::RIGHTS_WRITE_IF_CHANGED && rights_ == Rights::kRead);
  if (!only_reads) TD_RETURN_IF_ERROR(AdmitWrite());
  if (workers_.IsFull()) return Overloaded();
  return quota != nullptr ? MoveTo(*quota) : absl::OkStatus();
}

absl::Status AnyCall::MoveTo(Quota& quota) {
  const LimitScope limits(runtime_.limits);
  TD_ASSIGN_OR_RETURN(slot_, quota.Take());
  return absl::OkStatus();
}

// A call that only reads needs none of this. If a restart has lost the result of an earlier
// attempt, it simply makes another.
absl::Status AnyCall::AdmitWrite() {
  if (rights_ != Rights::kReadWrite) return ReadOnlyTokenError();
  if (!rules_.repeats_after_restart()) {
    TD_RETURN_IF_ERROR(
        handlers::CheckKnowsWritesOf(runtime_.context, exchange_.Header(kInstanceHeader)));
  }
  if (const std::string_view caller = exchange_.Header(kCallerHeader);
      !caller.empty() && !request_id_.empty()) {
    TD_ASSIGN_OR_RETURN(caller_, handlers::ParseCaller(caller));
    TD_RETURN_IF_ERROR(runtime_.outcomes.CheckNotForgotten(request_id_, *caller_));
  }
  const Journal* journal = runtime_.context.checkpointer.journal();
  const int64_t parked =
      runtime_.write_queues.parked_count() + (journal != nullptr ? journal->log.parked_count() : 0);
  if (parked >= runtime_.limits.max_queued_calls) return Overloaded();
  writes_ = true;
  return absl::OkStatus();
}

absl::Status AnyCall::ParseInto(const grpc::ByteBuffer& bytes,
                                google::protobuf::Message& request) const {
  method_.CountReceived(bytes.Length());
  grpc::ByteBuffer readable = bytes;  // Shares the bytes.
  return CatchErrors([&] {
    grpc::ProtoBufferReader reader(&readable);
    if (reader.status().ok() && request.ParseFromZeroCopyStream(&reader)) return absl::OkStatus();
    request.Clear();  // What it has of a name may not even be text.
    return Malformed("the request is not a valid ", request.GetTypeName());
  });
}

void AnyCall::InTurn(std::string_view name, WorkerPool::Task task) const {
  if (!writes_) return std::move(task)();
  // The names are the call's own, and it lasts until `task` has run.
  WhenLogHasRoom([this, name, task = std::move(task)]() mutable {
    runtime_.write_queues.Run(name, std::move(task));
  });
}

void AnyCall::InTurn(std::string_view name, std::string_view other, WorkerPool::Task task) const {
  if (other.empty()) return InTurn(name, std::move(task));
  WhenLogHasRoom([this, name, other, task = std::move(task)]() mutable {
    runtime_.write_queues.Run(name, other, std::move(task));
  });
}

absl::Status AnyCall::Run(Step step) const {
  if (exchange_.HasClientGone()) return absl::CancelledError("the call was cancelled");
  const LimitScope limits(runtime_.limits);
  const MemoryBudget::Scope scope(runtime_.budget, rules_.may_use_headroom()
                                                       ? MemoryBudget::Use::kRead
                                                       : MemoryBudget::Use::kWrite);
  return CatchErrors(step);
}

void AnyCall::KeepValueForLog(const Value& value, c10::Device device) {
  if (journal() == nullptr) return;
  logged_.value = value;
  logged_.device = device;
}

absl::StatusOr<std::string> AnyCall::Apply(google::protobuf::Message& response, Step step) const {
  if (journal() == nullptr) {
    TD_RETURN_IF_ERROR(Run(step));
    return response.SerializeAsString();
  }
  logged_.request_id = request_id_;
  if (caller_) {
    logged_.caller.emplace().set_name_hash(caller_->name_hash);
    logged_.caller->set_call_number(caller_->call_number);
  }
  LoggedCall logged(*journal(), logged_);
  const absl::Status status = Run(step);
  logged_.value = {};
  TD_RETURN_IF_ERROR(status);
  std::string reply = response.SerializeAsString();
  logged.KeepReply(reply);
  sync_through_ = logged.position().value_or(0);
  return reply;
}

// The earlier attempt may still be waiting for its sync, or that may have failed.
void AnyCall::NoteRecalled() const {
  if (journal() != nullptr) sync_through_ = journal()->log.end();
}

absl::Status AnyCall::RunOnce(google::protobuf::Message& response, Step step) const {
  if (request_id_.empty()) return journal() == nullptr ? Run(step) : Apply(response, step).status();
  const LimitScope limits(runtime_.limits);
  bool has_applied = false;
  const auto apply = [&] {
    has_applied = true;
    return Apply(response, step);
  };
  TD_ASSIGN_OR_RETURN(const std::string reply, runtime_.outcomes.Once(request_id_, apply, caller_));
  if (has_applied) return absl::OkStatus();
  NoteRecalled();
  return response.ParseFromString(reply) ? absl::OkStatus()
                                         : Malformed("the request id was used for another call");
}

bool AnyCall::Recall(google::protobuf::Message& response) const {
  const std::optional<std::string> reply =
      request_id_.empty() ? std::nullopt : runtime_.outcomes.Recall(request_id_);
  if (reply) NoteRecalled();
  return reply && response.ParseFromString(*reply);
}

absl::Status AnyCall::Account(const absl::Status& status, std::string_view subject,
                              const google::protobuf::Message* reply) {
  slot_.reset();
  logged_.value = {};
  const absl::Duration elapsed = absl::Now() - start_;
  method_.CountCall(status.code(), elapsed);
  if (elapsed >= SlowCalls::kThreshold && !has_waited_) {
    runtime_.metrics.slow_calls().Add(method_.name(), subject, exchange_.DescribeClient(), elapsed,
                                      status.code());
  }
  if (status.ok()) {
    if (reply != nullptr) method_.CountSent(reply->ByteSizeLong());
    return status;
  }
  const char* kind = is_for_queue_ ? "queue " : IsResult(subject) ? "result " : "tensordict ";
  absl::Status named = subject.empty() ? status : WithContext(status, kind + Quote(subject));
  if (absl::IsInternal(status)) runtime_.saw_internal_error = true;
  if (ConcernsTheOperator(status))
    runtime_.log.WriteSparingly(absl::StrCat(method_.name(), " from ", exchange_.DescribeClient(),
                                             " failed: ", named.message()));
  return named;
}

grpc::Status ServerCall::Conclude(const absl::Status& status, std::string_view subject,
                                  const google::protobuf::Message* reply) {
  return ToGrpc(Account(status, subject, reply), context());
}

}  // namespace tdserve
