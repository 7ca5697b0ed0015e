// Moves names to the servers that they belong on. docs/many-servers.md has the rules.
//
// Nothing is lost, wherever this is killed, because of the order of its steps: a name is copied,
// the copy is made durable, and only then is the original deleted, on the condition that it has not
// changed. It keeps no record of its own. A later run that finds a name on both servers goes on if
// the two are identical, and otherwise leaves both.

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include <google/protobuf/util/message_differencer.h>

#include "client/cpp/handle.h"
#include "core/base/text.h"
#include "tdserve/client.h"

namespace tdserve {
namespace {

// A checkpoint of the receiving servers follows each batch, which until then lies on both sides.
constexpr size_t kBatchNames = 256;
constexpr int64_t kBatchBytes = int64_t{1} << 30;
constexpr int kMaxCopies = 3;  // Of a name that keeps changing.

// One process, however many addresses lead to it.
struct Server {
  Connection* connection = nullptr;
  std::string instance_id;
  std::string durability;
};

struct Exported {
  v1::ExportedName header;
  uint64_t revision = 0;
  Value value;
};

struct Move {
  NameMove report;
  const Server* from = nullptr;
  const Server* to = nullptr;
  int64_t bytes = 0;
  int copy_count = 0;
  // Of the latest copy.
  uint64_t version = 0;
  uint64_t original_revision = 0;
  uint64_t copy_revision = 0;
};

absl::StatusOr<Server> Identify(Connection& connection, const CallOptions& call) {
  TD_ASSIGN_OR_RETURN(
      const v1::GetStatusResponse status,
      CallUnary(connection, &Stub::PrepareAsyncGetStatus, v1::GetStatusRequest(), call));
  return Server{&connection, status.instance_id(), status.durability()};
}

absl::StatusOr<Exported> Export(const Server& server, std::string_view name,
                                const CallOptions& call) {
  Exported exported;
  const auto on_first = [&](const v1::ExportResponse& first) {
    exported.header = first.exported();
    exported.revision = first.revision();
  };
  TD_ASSIGN_OR_RETURN(exported.value,
                      Download(*server.connection, &AdminStub::PrepareAsyncExport,
                               On<v1::ExportRequest>(name), {.call = call}, on_first));
  return exported;
}

// Bit for bit, but for where the servers keep them and how many ids they have skipped in crashes.
absl::StatusOr<bool> AreIdentical(Exported first, Exported second) {
  for (Exported* each : {&first, &second}) {
    each->header.clear_on_host();
    each->header.mutable_properties()->clear_min_next_row_id();
  }
  if (!google::protobuf::util::MessageDifferencer::Equals(first.header, second.header))
    return false;
  TD_ASSIGN_OR_RETURN(const auto one, ValueWriter::Create(first.value));
  TD_ASSIGN_OR_RETURN(const auto other, ValueWriter::Create(second.value));
  while (!one->done() && !other->done()) {
    v1::ValueChunk own;
    v1::ValueChunk others;
    TD_RETURN_IF_ERROR(one->Next(own));
    TD_RETURN_IF_ERROR(other->Next(others));
    if (own.SerializeAsString() != others.SerializeAsString()) return false;
  }
  return one->done() && other->done();
}

absl::Status OnBothServers() {
  return Error(Reason::kVersionConflict,
               "both servers have it, and the two differ; delete the one that you do not want");
}

// Whether a failure is the server's or the caller's, so that other names would meet it too.
bool EndsTheRun(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status) || absl::IsPermissionDenied(status) ||
         absl::IsUnauthenticated(status) || absl::IsUnimplemented(status);
}

class Mover {
 public:
  explicit Mover(const RebalanceOptions& options) : options_(options) {}

  absl::StatusOr<std::vector<NameMove>> Run(std::deque<Move> moves,
                                            const std::map<std::string, Server>& servers) && {
    waiting_ = std::move(moves);
    while (!waiting_.empty()) {
      TD_ASSIGN_OR_RETURN(std::vector<Move> batch, CopyBatch());
      TD_RETURN_IF_ERROR(SecureCopies(batch));
      for (Move& move : batch) TD_RETURN_IF_ERROR(DeleteOriginal(std::move(move)));
    }
    // Otherwise a crash would bring back what this run has deleted, or one that was killed.
    for (const auto& [id, server] : servers) TD_RETURN_IF_ERROR(MakeDurable(server));
    return std::move(reports_);
  }

 private:
  absl::Status Report(Move& move, const absl::Status& status) {
    if (EndsTheRun(status)) return WithContext(status, "moving " + Quote(move.report.name));
    move.report.status = status;
    if (options_.on_move) options_.on_move(move.report);
    reports_.push_back(std::move(move.report));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Move>> CopyBatch() {
    std::vector<Move> batch;
    for (int64_t bytes = 0; !waiting_.empty() && batch.size() < kBatchNames && bytes < kBatchBytes;
         waiting_.pop_front()) {
      Move& move = waiting_.front();
      const absl::Status copied = Copy(move);
      if (copied.ok()) {
        bytes += move.bytes;
        batch.push_back(std::move(move));
      } else if (ReasonOf(copied) != Reason::kNameNotFound) {  // It may have expired.
        TD_RETURN_IF_ERROR(Report(move, copied));
      }
    }
    return batch;
  }

  absl::Status Copy(Move& move) const {
    const std::string& name = move.report.name;
    ++move.copy_count;
    TD_ASSIGN_OR_RETURN(Exported original, Export(*move.from, name, options_.call));
    move.version = original.header.version();
    move.original_revision = original.revision;
    auto request = On<v1::ImportRequest>(name);
    *request.mutable_exported() = original.header;
    const absl::StatusOr<v1::ImportResponse> imported =
        Upload(*move.to->connection, &AdminStub::PrepareAsyncImport, request, original.value,
               options_.call);
    if (imported.ok()) move.copy_revision = imported->revision();
    if (ReasonOf(imported.status()) != Reason::kVersionConflict) return imported.status();

    // Equal versions would prove nothing, since each server numbers its own writes.
    absl::StatusOr<Exported> found = Export(*move.to, name, options_.call);
    if (ReasonOf(found.status()) == Reason::kNameNotFound) return imported.status();
    TD_RETURN_IF_ERROR(found.status());
    move.copy_revision = found->revision;
    TD_ASSIGN_OR_RETURN(const bool is_earlier_copy,
                        AreIdentical(std::move(original), *std::move(found)));
    return is_earlier_copy ? absl::OkStatus() : OnBothServers();
  }

  // Retries hide a restart, which may have undone writes.
  absl::Status CheckHasNotRestarted(const Server& server) const {
    TD_ASSIGN_OR_RETURN(const Server now, Identify(*server.connection, options_.call));
    if (now.instance_id == server.instance_id) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("the server at ", Escape(server.connection->address()), " has restarted"));
  }

  absl::Status MakeDurable(const Server& server) const {
    if (!server.durability.empty() && server.durability != "sync") {
      CallOptions patient = options_.call;
      patient.idle_timeout = absl::InfiniteDuration();
      const absl::StatusOr<v1::CheckpointResponse> saved = CallUnary(
          *server.connection, &Stub::PrepareAsyncCheckpoint, v1::CheckpointRequest(), patient);
      TD_RETURN_IF_ERROR(WithContext(saved.status(), Escape(server.connection->address())));
    }
    return CheckHasNotRestarted(server);
  }

  absl::Status SecureCopies(absl::Span<const Move> batch) const {
    std::set<const Server*> receivers;
    for (const Move& move : batch) receivers.insert(move.to);
    for (const Server* server : receivers) TD_RETURN_IF_ERROR(MakeDurable(*server));
    return absl::OkStatus();
  }

  absl::Status Delete(const Server& server, const Move& move, uint64_t revision) const {
    auto request = On<v1::DeleteExportedRequest>(move.report.name);
    request.set_expected_version(move.version);
    request.set_revision(revision);
    return CallUnary(*server.connection, &AdminStub::PrepareAsyncDeleteExported, request,
                     options_.call)
        .status();
  }

  absl::Status DeleteOriginal(Move move) {
    const absl::Status deleted = Delete(*move.from, move, move.original_revision);
    // Whatever has removed the original, the copy may now be the only one.
    if (ReasonOf(deleted) == Reason::kNameNotFound) return Report(move, absl::OkStatus());
    if (ReasonOf(deleted) != Reason::kVersionConflict) return Report(move, deleted);

    // If it is a restart that has changed the original, the copy is the newer of the two.
    TD_RETURN_IF_ERROR(CheckHasNotRestarted(*move.from));
    const absl::Status withdrawn = Delete(*move.to, move, move.copy_revision);
    if (ReasonOf(withdrawn) == Reason::kVersionConflict) return Report(move, OnBothServers());
    if (!withdrawn.ok() && ReasonOf(withdrawn) != Reason::kNameNotFound)
      return Report(move, withdrawn);
    if (move.copy_count == kMaxCopies) {
      return Report(move, Error(Reason::kVersionConflict, "it changed during each of ", kMaxCopies,
                                " copies; stop the programs that use it"));
    }
    waiting_.push_back(std::move(move));
    return absl::OkStatus();
  }

  const RebalanceOptions& options_;
  std::deque<Move> waiting_;
  std::vector<NameMove> reports_;
};

}  // namespace

absl::StatusOr<std::vector<NameMove>> Client::Rebalance(const Client& from,
                                                        const RebalanceOptions& options) const {
  // By instance: to move a name between two spellings of one address would be to delete it.
  std::map<std::string, Server> servers;
  std::map<const Connection*, const Server*> server_behind;
  std::vector<std::shared_ptr<Connection>> distinct;
  for (const Client* client : {this, &from}) {
    for (const std::shared_ptr<Connection>& connection : client->connections_) {
      TD_ASSIGN_OR_RETURN(const Server server, Identify(*connection, options.call));
      const auto [known, is_new] = servers.emplace(server.instance_id, server);
      server_behind[connection.get()] = &known->second;
      if (is_new) distinct.push_back(connection);
    }
  }

  std::deque<Move> moves;
  for (const std::shared_ptr<Connection>& holder : distinct) {
    TD_ASSIGN_OR_RETURN(const auto infos, Client({holder}).List(options.call));
    for (const TensorDictInfo& info : infos) {
      const Connection& owner = *ConnectionOf(info.name);
      Move move{.report = {info.name, holder->address(), owner.address()},
                .from = server_behind.at(holder.get()),
                .to = server_behind.at(&owner),
                .bytes = info.tensor_bytes};
      if (move.from != move.to) moves.push_back(std::move(move));
    }
  }
  if (!options.dry_run) return Mover(options).Run(std::move(moves), servers);
  std::vector<NameMove> planned;
  for (Move& move : moves) {
    if (options.on_move) options.on_move(move.report);
    planned.push_back(std::move(move.report));
  }
  return planned;
}

}  // namespace tdserve
