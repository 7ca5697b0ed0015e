#include "core/flatten.h"
#include "core/get.h"
#include "core/node.h"
#include "proto/convert.h"
#include "proto/value_stream.h"
#include "server/handlers.h"

namespace tdserve {
namespace {

// Keeps the reply, which names a result for each, within one message.
constexpr int kMaxKeySets = 10'000;

template <typename Request>
std::optional<uint64_t> ExpectedVersion(const Request& request) {
  return request.has_expected_version() ? std::optional(request.expected_version()) : std::nullopt;
}

template <typename Request>
Store::PutOptions PutOptionsOf(const Request& request) {
  return {.expected_version = ExpectedVersion(request),
          .ttl = request.has_ttl_ms() ? absl::Milliseconds(request.ttl_ms())
                                      : absl::InfiniteDuration()};
}

template <typename Request>
std::string_view SeparatorOf(const Request& request) {
  return request.has_separator() ? std::string_view(request.separator()) : ".";
}

template <typename Response>
absl::StatusOr<Response> WithVersion(const absl::StatusOr<uint64_t>& version) {
  TD_RETURN_IF_ERROR(version.status());
  Response response;
  response.set_version(*version);
  return response;
}

}  // namespace

template <typename Request>
absl::StatusOr<c10::Device> Handlers::DeviceToWrite(const Request& request) {
  TD_ASSIGN_OR_RETURN(const Version version, store_.Read(request.name()));
  TD_RETURN_IF_ERROR(CheckVersion(ExpectedVersion(request), version.number));
  TD_RETURN_IF_ERROR(CheckUnlocked(version.content));
  return version.content.device().value_or(device_);
}

template <typename Request>
absl::StatusOr<uint64_t> Handlers::Reorganise(
    const Request& request, absl::FunctionRef<absl::Status(TensorDict&)> operation) {
  if (request.inplace()) {
    TD_RETURN_IF_ERROR(CheckWritable(request.view()));
    return store_.Update(request.view().name(), ExpectedVersion(request), operation);
  }
  TD_ASSIGN_OR_RETURN(Version version, Resolve(request.view(), Demand::Everything()));
  TD_RETURN_IF_ERROR(CheckVersion(ExpectedVersion(request), version.number));
  TD_RETURN_IF_ERROR(operation(version.content));
  return version.number;
}

absl::StatusOr<Upload<v1::PutResponse>> Handlers::Put(const v1::PutRequest& request) {
  if (!v1::Placement_IsValid(request.placement())) {
    return Malformed("unknown placement ", static_cast<int>(request.placement()));
  }
  const Store::PutOptions options = PutOptionsOf(request);
  TD_RETURN_IF_ERROR(store_.CheckPut(request.name(), options));
  return Upload<v1::PutResponse>{
      request.placement() == v1::PLACEMENT_HOST ? c10::Device(c10::kCPU) : device_,
      [this, name = request.name(),
       options](const Value& value) -> absl::StatusOr<v1::PutResponse> {
        TD_ASSIGN_OR_RETURN(TensorDict td, AsTensorDict(value));
        return WithVersion<v1::PutResponse>(store_.Put(name, std::move(td), options));
      }};
}

absl::StatusOr<v1::SaveAsResponse> Handlers::SaveAs(const v1::SaveAsRequest& request) {
  TD_ASSIGN_OR_RETURN(Version version, Resolve(request.view(), Demand::Everything()));
  return WithVersion<v1::SaveAsResponse>(
      WithContext(store_.Put(request.name(), std::move(version.content), PutOptionsOf(request)),
                  "saving as " + NestedKey(request.name()).ToString()));
}

absl::StatusOr<v1::DeleteResponse> Handlers::Delete(const v1::DeleteRequest& request) {
  TD_RETURN_IF_ERROR(store_.Delete(request.name(), ExpectedVersion(request)));
  return v1::DeleteResponse();
}

absl::StatusOr<v1::SplitKeysResponse> Handlers::SplitKeys(const v1::SplitKeysRequest& request) {
  if (request.key_sets_size() > kMaxKeySets) {
    return Error(Reason::kLimitExceeded, "there are ", request.key_sets_size(),
                 " key sets; the limit is ", kMaxKeySets);
  }
  std::vector<KeySet> sets;
  for (const v1::KeySet& message : request.key_sets()) {
    TD_ASSIGN_OR_RETURN(KeySet set, FromProto(message));
    sets.push_back(std::move(set));
  }
  std::vector<TensorDict> parts;
  const auto split = [&](TensorDict& td) -> absl::Status {
    SplitKeysOptions options{.strict = !request.allow_missing(),
                             .reproduce_struct = request.reproduce_struct()};
    if (request.has_default_value()) {
      TD_ASSIGN_OR_RETURN(options.default_value,
                          DecodeWhole(request.default_value(), td.device().value_or(device_)));
    }
    TD_ASSIGN_OR_RETURN(parts, request.inplace() ? td.SplitKeysInPlace(sets, options)
                                                 : td.SplitKeys(sets, options));
    if (request.inplace()) parts.pop_back();
    return absl::OkStatus();
  };
  TD_ASSIGN_OR_RETURN(auto response,
                      WithVersion<v1::SplitKeysResponse>(Reorganise(request, split)));
  for (TensorDict& part : parts)
    *response.add_parts() = AddResult(std::move(part), response.version());
  return response;
}

absl::StatusOr<v1::UnflattenKeysResponse> Handlers::UnflattenKeys(
    const v1::UnflattenKeysRequest& request) {
  return Rename<v1::UnflattenKeysResponse>(request, &TensorDict::UnflattenKeys,
                                           &TensorDict::UnflattenKeysInPlace);
}

absl::StatusOr<v1::FlattenKeysResponse> Handlers::FlattenKeys(
    const v1::FlattenKeysRequest& request) {
  return Rename<v1::FlattenKeysResponse>(request, &TensorDict::FlattenKeys,
                                         &TensorDict::FlattenKeysInPlace);
}

template <typename Response, typename Request, typename Copying, typename InPlace>
absl::StatusOr<Response> Handlers::Rename(const Request& request, Copying copying,
                                          InPlace in_place) {
  TensorDict renamed;
  const auto rename = [&](TensorDict& td) -> absl::Status {
    if (request.inplace()) return (td.*in_place)(SeparatorOf(request));
    TD_ASSIGN_OR_RETURN(renamed, (td.*copying)(SeparatorOf(request)));
    return absl::OkStatus();
  };
  TD_ASSIGN_OR_RETURN(Response response, WithVersion<Response>(Reorganise(request, rename)));
  if (!request.inplace())
    *response.mutable_result() = AddResult(std::move(renamed), response.version());
  return response;
}

absl::StatusOr<Upload<v1::SetResponse>> Handlers::Set(const v1::SetRequest& request) {
  TD_ASSIGN_OR_RETURN(const c10::Device device, DeviceToWrite(request));
  return Upload<v1::SetResponse>{
      device, [this, name = request.name(), expected = ExpectedVersion(request),
               key = FromProto(request.key())](const Value& value) {
        return WithVersion<v1::SetResponse>(
            store_.Update(name, expected, [&](TensorDict& td) { return td.Set(key, value); }));
      }};
}

absl::StatusOr<Upload<v1::UpdateResponse>> Handlers::Update(const v1::UpdateRequest& request) {
  TD_ASSIGN_OR_RETURN(const c10::Device device, DeviceToWrite(request));
  return Upload<v1::UpdateResponse>{
      device,
      [this, name = request.name(), expected = ExpectedVersion(request)](
          const Value& value) -> absl::StatusOr<v1::UpdateResponse> {
        TD_ASSIGN_OR_RETURN(const TensorDict other, AsTensorDict(value));
        return WithVersion<v1::UpdateResponse>(
            store_.Update(name, expected, [&](TensorDict& td) { return td.Update(other); }));
      }};
}

absl::StatusOr<v1::DeleteKeyResponse> Handlers::DeleteKey(const v1::DeleteKeyRequest& request) {
  return WithVersion<v1::DeleteKeyResponse>(
      store_.Update(request.name(), ExpectedVersion(request),
                    [&](TensorDict& td) { return td.Delete(FromProto(request.key())); }));
}

absl::StatusOr<v1::WriteBackResponse> Handlers::WriteBack(const v1::WriteBackRequest& request) {
  TD_ASSIGN_OR_RETURN(const Version edited, store_.Read(request.result_name()));
  if (edited.number == request.source_version())
    return WithVersion<v1::WriteBackResponse>(edited.number);
  TD_RETURN_IF_ERROR(CheckWritable(request.source()));
  const auto write_back = request.flattened() ? WriteBackFlattened : WriteBackUnflattened;
  return WithVersion<v1::WriteBackResponse>(store_.Update(
      request.source().name(), request.source_version(), [&](TensorDict& td) -> absl::Status {
        TD_RETURN_IF_ERROR(CheckUnlocked(td));
        TD_ASSIGN_OR_RETURN(td, write_back(td, edited.content, SeparatorOf(request)));
        return absl::OkStatus();
      }));
}

absl::StatusOr<v1::SetLockResponse> Handlers::SetLock(const v1::SetLockRequest& request) {
  TD_ASSIGN_OR_RETURN(const bool was_locked, store_.SetLocked(request.name(), request.locked()));
  v1::SetLockResponse response;
  response.set_was_locked(was_locked);
  return response;
}

}  // namespace tdserve
