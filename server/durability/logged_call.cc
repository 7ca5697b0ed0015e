#include "server/durability/logged_call.h"

#include "core/base/errors.h"
#include "server/durability/name_properties.h"

namespace tdserve {
namespace {

// Tied weights stay tied, and the blocks of an appended name are not joined first.
absl::StatusOr<std::unique_ptr<ValueWriter>> WriterOf(const Table& table) {
  Pieces pieces;
  TD_ASSIGN_OR_RETURN(const TensorDict td, table.Join(Demand::Everything(), &pieces));
  TD_ASSIGN_OR_RETURN(Disassembled parts,
                      table.is_whole() ? DisassembleTied(td) : Disassemble(td, pieces));
  return ValueWriter::Of(std::move(parts));
}

}  // namespace

KeptReplies::Reply ReplyTo(const v1::LoggedWrite& write, std::string response) {
  KeptReplies::Reply reply;
  reply.set_request_id(write.request_id());
  if (write.has_caller()) *reply.mutable_caller() = write.caller();
  reply.set_unix_us(write.unix_us());
  reply.set_response(std::move(response));
  return reply;
}

LoggedCall::LoggedCall(Journal& journal, const Call& call) : journal_(journal), call_(call) {
  journal_.log.gate().Enter();
}

LoggedCall::~LoggedCall() { journal_.log.gate().Leave(); }

absl::Status LoggedCall::Write(const Commit& commit) {
  TD_DCHECK(!position_) << "a call commits once, or a crash could leave half of it";
  return CatchErrors([&] { return Append(commit); });
}

absl::Status LoggedCall::Append(const Commit& commit) {
  v1::LoggedWrite write;
  write.set_name(commit.name);
  write.set_version(commit.version);
  write.set_unix_us(absl::ToUnixMicros(journal_.store.Now()));
  for (const std::string_view name : commit.new_names) write.add_new_names(name);
  write.set_method(call_.method);
  if (commit.sampled_rows) write.set_sampled_rows(*commit.sampled_rows);
  if (const std::optional<Queue::Held>& lease = commit.lease) {
    write.mutable_lease()->set_id(lease->lease_id);
    write.mutable_lease()->set_consumer(lease->consumer);
    write.mutable_lease()->mutable_rows()->Assign(lease->rows.begin(), lease->rows.end());
  }
  // A restart loses the name that has replaced the removed one, so that call must apply again.
  if (commit.source != Source::kRemoval) {
    write.set_request_id(call_.request_id);
    if (call_.caller) *write.mutable_caller() = *call_.caller;
  }

  std::unique_ptr<ValueWriter> value;
  std::optional<c10::Device> device = call_.device;
  if (commit.source == Source::kRequest) {
    write.set_request(call_.request);
    if (!call_.value.is_none()) {
      TD_ASSIGN_OR_RETURN(Disassembled parts, DisassembleTied(call_.value));
      TD_ASSIGN_OR_RETURN(value, ValueWriter::Of(std::move(parts)));
    }
  } else if (commit.source == Source::kRemoval) {
    write.set_is_removal(true);
  } else {
    *write.mutable_content() = PropertiesOf(*commit.content);
    device = commit.content->content.device();
    if (commit.source == Source::kContent) {
      TD_ASSIGN_OR_RETURN(value, WriterOf(commit.content->content));
    }
  }
  write.set_on_host(!journal_.device.is_cpu() && device == c10::Device(c10::kCPU));

  KeptReplies::Reply reply = ReplyTo(write, {});
  TD_ASSIGN_OR_RETURN(position_, journal_.log.Append(std::move(write), value.get()));
  reply_ = std::move(reply);
  return absl::OkStatus();
}

void LoggedCall::KeepReply(std::string_view response) {
  if (!reply_) return;
  reply_->set_response(response);
  journal_.replies.Add(*std::move(reply_));
  reply_.reset();
}

}  // namespace tdserve
