#include "tdserve/pipeline.h"

#include <algorithm>
#include <map>

#include "client/cpp/requests.h"
#include "client/cpp/rounds.h"
#include "core/base/text.h"
#include "proto/codec/convert.h"

namespace tdserve {
namespace {

constexpr int64_t kMaxValueBytes = int64_t{2} << 20;
constexpr size_t kMaxValueEntries = 4096;

using Calls = std::vector<std::unique_ptr<SmallCall>>;
template <typename T>
using Result = std::shared_ptr<absl::StatusOr<T>>;

// `Method` is the stub's, and `convert` makes the result from the response or the downloaded value.
template <typename T, typename Request, typename Response, typename Method, typename Convert>
class TypedCall final : public SmallCall {
 public:
  TypedCall(Result<T> result, RemoteTensorDict own_subject, Method stub_method, Request request,
            Convert convert)
      : SmallCall(std::move(own_subject), *Request::descriptor()),
        result_(std::move(result)),
        stub_method_(stub_method),
        request_(std::move(request)),
        convert_(std::move(convert)) {
    if (const absl::Status checked = CheckRequest(request_); !checked.ok()) {
      End(checked);
    } else {
      message = request_.SerializeAsString();
    }
  }

  absl::Status ReadReply(ClientLaneCall& on_lane) override {
    if constexpr (kDownloads) {
      return Download([&](const auto& consume) { return ReceiveAll<Response>(on_lane, consume); });
    } else {
      Response response;
      TD_RETURN_IF_ERROR(on_lane.ReceiveOnly(response));
      return Keep(convert_(response));
    }
  }

  absl::Status MakeAlone(Connection& through, const CallOptions& options,
                         const RequestId& id) override {
    if constexpr (kDownloads) {
      return Download([&](const auto& consume) {
        return AttemptStream(through, stub_method_, request_, options, consume);
      });
    } else {
      Response response;
      if constexpr (requires { request_.value(); }) {
        TD_ASSIGN_OR_RETURN(const Value value, DecodeWhole(request_.value(), c10::kCPU));
        Request fields = request_;
        fields.clear_value();
        TD_RETURN_IF_ERROR(
            AttemptUpload(through, stub_method_, fields, value, options, id, response));
      } else {
        TD_RETURN_IF_ERROR(AttemptUnary(through, stub_method_, request_, options, id, response));
      }
      return Keep(convert_(response));
    }
  }

  void Fail(const absl::Status& failure) override { *result_ = failure; }

 private:
  static constexpr bool kDownloads = requires(const Response& response) { response.value(); };

  template <typename Receive>
  absl::Status Download(const Receive& receive) {
    ValueReader reader(c10::kCPU);
    TD_RETURN_IF_ERROR(
        receive([&](Response& response, const auto& read_payload) -> absl::StatusOr<bool> {
          TD_RETURN_IF_ERROR(reader.Add(*response.mutable_value()));
          TD_RETURN_IF_ERROR(read_payload(reader));
          return !reader.is_complete();
        }));
    TD_ASSIGN_OR_RETURN(const Value value, reader.Finish());
    return Keep(convert_(value));
  }

  absl::Status Keep(absl::StatusOr<T> outcome) {
    *result_ = std::move(outcome);
    return result_->status();
  }

  const Result<T> result_;
  const Method stub_method_;
  const Request request_;
  const Convert convert_;
};

template <typename Response, typename T, typename Method, typename Request, typename Convert>
SmallCall& Add(Calls& calls, const Result<T>& result, RemoteTensorDict subject, Method method,
               Request request, Convert convert) {
  return *calls.emplace_back(std::make_unique<TypedCall<T, Request, Response, Method, Convert>>(
      result, std::move(subject), method, std::move(request), std::move(convert)));
}

absl::Status EncodeSmall(const Value& value, v1::ValueChunk& chunk) {
  TD_ASSIGN_OR_RETURN(Disassembled parts, DisassembleTied(value));
  TD_ASSIGN_OR_RETURN(const std::unique_ptr<ValueWriter> writer, ValueWriter::Of(std::move(parts)));
  if (writer->payload_bytes() > kMaxValueBytes || writer->entry_count() > kMaxValueEntries) {
    return Error(Reason::kLimitExceeded, "a call in a pipeline may send ",
                 FormatBytes(kMaxValueBytes), " in ", kMaxValueEntries,
                 " entries, and this one has ", FormatBytes(writer->payload_bytes()), " in ",
                 writer->entry_count(), " entries; make it outside the pipeline");
  }
  TD_ASSIGN_OR_RETURN(chunk, writer->Whole());
  return absl::OkStatus();
}

template <typename Response, typename T, typename Method, typename Request, typename Convert>
void AddUpload(Calls& calls, const Result<T>& result, RemoteTensorDict subject, Method method,
               Request request, const Value& value, Convert convert) {
  const absl::Status encoded = EncodeSmall(value, *request.mutable_value());
  SmallCall& call =
      Add<Response>(calls, result, std::move(subject), method, std::move(request), convert);
  if (!encoded.ok()) call.End(encoded);
}

constexpr auto kVersionOf = [](const auto& response) { return response.version(); };

}  // namespace

Pipeline::Pipeline(Client client) : client_(std::move(client)) {}

Pipeline::~Pipeline() = default;

PendingCall<Value> Pipeline::Get(const RemoteTensorDict& source, const NestedKey& key,
                                 const GetOptions& options) {
  PendingCall<Value> pending;
  Add<v1::GetResponse>(calls_, pending.result_, source, &Stub::PrepareAsyncGet,
                       Getting(Handle::Of(source), key, options),
                       [otherwise = options.default_value](const Value& value) {
                         return value.is_none() && otherwise ? *otherwise : value;
                       });
  return pending;
}

PendingCall<TensorDict> Pipeline::Fetch(const RemoteTensorDict& source) {
  PendingCall<TensorDict> pending;
  Add<v1::FetchResponse>(calls_, pending.result_, source, &Stub::PrepareAsyncFetch,
                         Handle::Of(source).Reading<v1::FetchRequest>(),
                         [](const Value& value) { return AsTensorDict(value); });
  return pending;
}

PendingCall<uint64_t> Pipeline::Put(std::string_view name, const TensorDict& td,
                                    const PutOptions& options) {
  PendingCall<uint64_t> pending;
  AddUpload<v1::PutResponse>(calls_, pending.result_, client_[name], &Stub::PrepareAsyncPut,
                             Putting(name, options), td, kVersionOf);
  return pending;
}

PendingCall<uint64_t> Pipeline::Set(std::string_view name, const NestedKey& key, const Value& value,
                                    const WriteOptions& write) {
  auto request = On<v1::SetRequest>(name);
  SetExpectedVersion(write, request);
  *request.mutable_key() = ToProto(key);
  PendingCall<uint64_t> pending;
  AddUpload<v1::SetResponse>(calls_, pending.result_, client_[name], &Stub::PrepareAsyncSet,
                             std::move(request), value, kVersionOf);
  return pending;
}

PendingCall<Appended> Pipeline::Append(std::string_view name, const TensorDict& td,
                                       const AppendOptions& options) {
  PendingCall<Appended> pending;
  AddUpload<v1::AppendResponse>(calls_, pending.result_, client_[name], &Stub::PrepareAsyncAppend,
                                Appending(name, options), td, &AppendedBy);
  return pending;
}

PendingCall<std::monostate> Pipeline::Delete(std::string_view name, const WriteOptions& write) {
  auto request = On<v1::DeleteRequest>(name);
  SetExpectedVersion(write, request);
  PendingCall<std::monostate> pending;
  Add<v1::DeleteResponse>(calls_, pending.result_, client_[name], &Stub::PrepareAsyncDelete,
                          std::move(request), [](const auto&) { return std::monostate(); });
  return pending;
}

absl::Status Pipeline::Run(const CallOptions& call) {
  const Calls calls = std::exchange(calls_, {});
  // By address, so that a handle of another client keeps its place in the order.
  std::map<std::string_view, std::vector<SmallCall*>> by_server;
  for (const auto& each : calls) {
    if (!each->status) by_server[each->connection().address()].push_back(each.get());
  }
  for (const auto& [address, own] : by_server) {
    const auto found = std::ranges::find(client_.connections_, address, &Connection::address);
    SendInRounds(found != client_.connections_.end() ? **found : own.front()->connection(), own,
                 call);
  }
  absl::Status first_failure;
  for (const auto& each : calls) first_failure.Update(each->status.value_or(absl::OkStatus()));
  return first_failure;
}

}  // namespace tdserve
