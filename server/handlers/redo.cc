#include "server/handlers/redo.h"

#include <absl/container/flat_hash_map.h>

#include "core/base/text.h"
#include "proto/rpc/methods.h"
#include "server/durability/name_properties.h"
#include "server/handlers/messages.h"

namespace tdserve::handlers {
namespace {

using Reply = absl::StatusOr<std::string>;

// Takes what a handler has returned to its end.
struct Finisher {
  Reply operator()(const google::protobuf::Message& response) const {
    return response.SerializeAsString();
  }
  template <typename Response>
  Reply operator()(Upload<Response> upload) const {
    TD_ASSIGN_OR_RETURN(Response outcome, std::move(upload.commit)(value));
    return (*this)(std::move(outcome));
  }
  template <typename Response>
  Reply operator()(Blocking<Response> work) const {
    TD_ASSIGN_OR_RETURN(auto commit, work.prepare());
    if (!commit) return Malformed("it would have to wait");
    TD_ASSIGN_OR_RETURN(Response response, std::move(commit)());
    return (*this)(std::move(response));
  }
  template <typename Response>
  Reply operator()(Awaited<Response> awaited) const {
    TD_ASSIGN_OR_RETURN(const std::optional<Response> response, awaited.attempt({}));
    return response ? (*this)(*response) : Malformed("it would have to wait");
  }
  template <typename Response>
  Reply operator()(const Producer<Response>& /*producer*/) const {
    return Malformed("it is no write");
  }
  template <typename Response>
  Reply operator()(const Deferred<Response>& /*work*/) const {
    return Malformed("it is no write");
  }

  const Value& value;
};

using Repeater = std::function<Reply(const Context&, std::string_view request, const Value&)>;
using Repeaters = absl::flat_hash_map<std::string_view, Repeater>;

template <typename Request, typename Result>
void Bind(Repeaters& repeaters, Handler<Request, Result> handler) {
  const google::protobuf::MethodDescriptor& method = MethodOf(*Request::descriptor());
  if (RulesOf(method).needs() == v1::RIGHTS_READ) return;
  repeaters[method.name()] = [handler](const Context& context, std::string_view bytes,
                                       const Value& value) -> Reply {
    Request request;
    if (!request.ParseFromString(bytes)) return Malformed("its request is not valid");
    // It held then. A take gives a queue a version that is not in the log.
    if constexpr (requires { request.clear_expected_version(); }) request.clear_expected_version();
    TD_ASSIGN_OR_RETURN(Result result, handler(context, request));
    return Finisher{value}(std::move(result));
  };
}

Reply Repeat(const Context& context, const v1::LoggedWrite& write, const Value& value) {
  static const Repeaters* const repeaters = [] {
    auto* all = new Repeaters;
    std::apply([&](auto... each) { (Bind(*all, each), ...); }, kAll);
    return all;
  }();
  const auto found = repeaters->find(write.method());
  if (found == repeaters->end()) return Malformed("there is no write ", Quote(write.method()));
  return found->second(context, write.request(), value);
}

absl::StatusOr<Table> TableOf(const Context& context, const v1::LoggedWrite& write,
                              const Value& value) {
  Table table;
  if (value.is_none()) {
    TD_ASSIGN_OR_RETURN(const Version own, context.store.Read(write.name()));
    table = own.content;
  } else {
    TD_ASSIGN_OR_RETURN(TensorDict td, AsTensorDict(value));
    table = Table(std::move(td));
  }
  TD_RETURN_IF_ERROR(SetIdsAndBound(write.content(), table));
  return table;
}

// The reply of each call that is logged by its content has just the version.
Reply ReplyWith(std::string_view method, uint64_t version) {
  for (const google::protobuf::MethodDescriptor* each : AllMethods()) {
    const google::protobuf::FieldDescriptor* field =
        each->output_type()->FindFieldByName("version");
    if (each->name() != method || field == nullptr) continue;
    const std::unique_ptr<google::protobuf::Message> response(
        google::protobuf::MessageFactory::generated_factory()
            ->GetPrototype(each->output_type())
            ->New());
    response->GetReflection()->SetUInt64(response.get(), field, version);
    return response->SerializeAsString();
  }
  return Malformed("there is no write ", Quote(method));
}

Reply SetContent(const Context& context, const v1::LoggedWrite& write, const Table& table) {
  absl::StatusOr<uint64_t> version;
  if (write.new_names().empty()) {
    version = context.store.Update(write.name(), Store::Change::kKeys, {}, [&](Table& own) {
      own = table;
      return absl::OkStatus();
    });
  } else {
    Store::PutOptions options{.expires = ExpiryOf(write.content())};
    TD_ASSIGN_OR_RETURN(options.metadata, MetadataOf(write.content().metadata()));
    version = context.store.Put(write.name(), table, options);
  }
  TD_RETURN_IF_ERROR(version.status());
  return ReplyWith(write.method(), *version);
}

// What the write found, but is not logged on its own.
absl::Status RestoreCircumstances(const Context& context, const v1::LoggedWrite& write) {
  if (write.has_sampled_rows()) {
    if (write.sampled_rows() < 0) return Malformed("a count is negative");
    TD_RETURN_IF_ERROR(context.store.UseReplay(write.name(), [&](const Version&, Replay& replay) {
      replay.RestoreSampled(write.sampled_rows());
      return absl::OkStatus();
    }));
  }
  if (!write.has_lease()) return absl::OkStatus();
  TD_ASSIGN_OR_RETURN(const Version version, context.store.ReadQueue(write.name()));
  const v1::LoggedWrite::Lease& lease = write.lease();
  return version.queue->Change([&](Queue& queue) {
    return queue.RestoreLease(
        {lease.id(), lease.consumer(), {lease.rows().begin(), lease.rows().end()}});
  });
}

Reply Apply(const Context& context, const v1::LoggedWrite& write, const Value& value) {
  Table table;  // Before the name goes, since it may be the name's own.
  if (write.has_content()) {
    TD_ASSIGN_OR_RETURN(table, TableOf(context, write, value));
  }
  for (const std::string& name : write.new_names()) context.store.Delete(name, {}).IgnoreError();
  if (write.is_removal()) return std::string();
  TD_RETURN_IF_ERROR(RestoreCircumstances(context, write));
  return write.has_content() ? SetContent(context, write, table) : Repeat(context, write, value);
}

}  // namespace

Reply Redo(const Context& context, const v1::LoggedWrite& write, const Value& value) {
  std::string response;
  TD_RETURN_IF_ERROR(context.store.Redo(write.version(), [&]() -> absl::Status {
    TD_ASSIGN_OR_RETURN(response, Apply(context, write, value));
    return absl::OkStatus();
  }));
  return response;
}

}  // namespace tdserve::handlers
