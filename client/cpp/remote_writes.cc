// The calls of RemoteTensorDict that can change what is stored.

#include "client/cpp/handle.h"
#include "core/ops/split_keys.h"
#include "proto/codec/convert.h"

namespace tdserve {
namespace {

// A request that changes the handle's name.
template <typename Request>
absl::StatusOr<Request> Writing(const Handle& handle, const WriteOptions& write) {
  TD_RETURN_IF_ERROR(CheckWritable(handle.view));
  Request request;
  if constexpr (requires { request.set_inplace(true); }) {
    *request.mutable_view() = handle.view;
    request.set_inplace(true);
  } else {
    request.set_name(handle.view.name());
  }
  if constexpr (requires { request.expected_version(); }) SetExpectedVersion(write, request);
  return request;
}

template <typename Response>
absl::StatusOr<uint64_t> VersionOf(const absl::StatusOr<Response>& response) {
  TD_RETURN_IF_ERROR(response.status());
  return response->version();
}

absl::StatusOr<std::vector<RemoteTensorDict>> Split(const Handle& handle,
                                                    const v1::SplitKeysRequest& start,
                                                    const std::vector<KeySet>& sets,
                                                    const SplitKeysOptions& options,
                                                    const CallOptions& call) {
  google::protobuf::Arena arena;  // Or malloc and free take most of the time for many keys.
  auto& request = *google::protobuf::Arena::Create<v1::SplitKeysRequest>(&arena, start);
  for (const KeySet& set : sets) ToProto(set, *request.add_key_sets());
  request.set_allow_missing(!options.strict);
  request.set_reproduce_struct(options.reproduce_struct);
  if (!options.strict && !options.default_value.is_none()) {
    TD_ASSIGN_OR_RETURN(*request.mutable_default_value(), EncodeWhole(options.default_value));
  }
  TD_ASSIGN_OR_RETURN(const v1::SplitKeysResponse response,
                      CallUnary(*handle.connection, &Stub::PrepareAsyncSplitKeys, request, call));
  std::vector<RemoteTensorDict> parts;
  for (const v1::Result& part : response.parts()) parts.push_back(handle.ToResult(part));
  return parts;
}

// FlattenKeys or UnflattenKeys, out of place.
template <typename Request, typename Reader>
absl::StatusOr<v1::Result> Rename(const Handle& handle, StubMethod<Request, Reader> method,
                                  std::string_view separator, const CallOptions& call) {
  auto request = handle.Reading<Request>();
  request.set_separator(separator);
  TD_ASSIGN_OR_RETURN(const auto response, CallUnary(*handle.connection, method, request, call));
  return response.result();
}

template <typename Request, typename Reader>
absl::StatusOr<uint64_t> RenameInPlace(const Handle& handle, StubMethod<Request, Reader> method,
                                       std::string_view separator, const WriteOptions& write) {
  TD_ASSIGN_OR_RETURN(auto request, Writing<Request>(handle, write));
  request.set_separator(separator);
  return VersionOf(CallUnary(*handle.connection, method, request, write.call));
}

template <typename Request, typename Reader>
absl::Status EditRenamed(const Handle& handle, StubMethod<Request, Reader> method,
                         const RemoteTensorDict::Editor& edit, std::string_view separator,
                         const CallOptions& call) {
  TD_ASSIGN_OR_RETURN(const v1::Result result, Rename(handle, method, separator, call));
  const RemoteTensorDict renamed = handle.ToResult(result);
  TD_RETURN_IF_ERROR(edit(renamed));
  v1::WriteBackRequest request;
  *request.mutable_source() = handle.view;
  request.set_source_version(result.version());
  request.set_result_name(result.name());
  request.set_flattened(std::is_same_v<Request, v1::FlattenKeysRequest>);
  request.set_separator(separator);
  return CallUnary(*handle.connection, &Stub::PrepareAsyncWriteBack, request, call).status();
}

absl::StatusOr<uint64_t> EditKeys(const Handle& handle, const v1::EditKeysRequest& request,
                                  const WriteOptions& write) {
  return VersionOf(CallUnary(*handle.connection, &Stub::PrepareAsyncEditKeys, request, write.call));
}

absl::Status SetLock(const Handle& handle, bool locked, const CallOptions& call) {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::SetLockRequest>(handle, {}));
  request.set_locked(locked);
  return CallUnary(*handle.connection, &Stub::PrepareAsyncSetLock, request, call).status();
}

}  // namespace

absl::StatusOr<std::vector<RemoteTensorDict>> RemoteTensorDict::SplitKeys(
    const std::vector<KeySet>& sets, const SplitKeysOptions& options,
    const CallOptions& call) const {
  if (!HasPredicate(sets))
    return Split(*handle_, handle_->Reading<v1::SplitKeysRequest>(), sets, options, call);
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict pinned, Snapshot(call));
  TD_ASSIGN_OR_RETURN(const Description description, pinned.Describe(call));
  return pinned.SplitKeys(ResolvePredicates(sets, description.entries), options, call);
}

absl::StatusOr<std::vector<RemoteTensorDict>> RemoteTensorDict::SplitKeysInPlace(
    const std::vector<KeySet>& sets, const SplitKeysOptions& options,
    const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::SplitKeysRequest>(*handle_, write));
  if (HasPredicate(sets)) {
    TD_ASSIGN_OR_RETURN(const Description description, Describe(write.call));
    return SplitKeysInPlace(
        ResolvePredicates(sets, description.entries), options,
        {write.expected_version.value_or(description.info.version), write.call});
  }
  TD_ASSIGN_OR_RETURN(auto parts, Split(*handle_, request, sets, options, write.call));
  parts.push_back(*this);
  return parts;
}

absl::StatusOr<RemoteTensorDict> RemoteTensorDict::UnflattenKeys(std::string_view separator,
                                                                 const CallOptions& call) const {
  TD_ASSIGN_OR_RETURN(const v1::Result result,
                      Rename(*handle_, &Stub::PrepareAsyncUnflattenKeys, separator, call));
  return handle_->ToResult(result);
}

absl::StatusOr<RemoteTensorDict> RemoteTensorDict::FlattenKeys(std::string_view separator,
                                                               const CallOptions& call) const {
  TD_ASSIGN_OR_RETURN(const v1::Result result,
                      Rename(*handle_, &Stub::PrepareAsyncFlattenKeys, separator, call));
  return handle_->ToResult(result);
}

absl::StatusOr<uint64_t> RemoteTensorDict::UnflattenKeysInPlace(std::string_view separator,
                                                                const WriteOptions& write) const {
  return RenameInPlace(*handle_, &Stub::PrepareAsyncUnflattenKeys, separator, write);
}

absl::StatusOr<uint64_t> RemoteTensorDict::FlattenKeysInPlace(std::string_view separator,
                                                              const WriteOptions& write) const {
  return RenameInPlace(*handle_, &Stub::PrepareAsyncFlattenKeys, separator, write);
}

absl::Status RemoteTensorDict::WithUnflattenedKeys(const Editor& edit, std::string_view separator,
                                                   const CallOptions& call) const {
  return EditRenamed(*handle_, &Stub::PrepareAsyncUnflattenKeys, edit, separator, call);
}

absl::Status RemoteTensorDict::WithFlattenedKeys(const Editor& edit, std::string_view separator,
                                                 const CallOptions& call) const {
  return EditRenamed(*handle_, &Stub::PrepareAsyncFlattenKeys, edit, separator, call);
}

absl::StatusOr<RemoteTensorDict> RemoteTensorDict::SaveAs(std::string_view name,
                                                          const SaveOptions& options) const {
  TD_RETURN_IF_ERROR(handle_->CheckCanSaveAs(name));
  auto request = handle_->Reading<v1::SaveAsRequest>();
  SetDestination(name, options, request);
  TD_ASSIGN_OR_RETURN(
      const v1::SaveAsResponse response,
      CallUnary(*handle_->connection, &Stub::PrepareAsyncSaveAs, request, options.call));
  return Handle::ToName(handle_->connection, name, response.version());
}

absl::StatusOr<uint64_t> RemoteTensorDict::Set(const NestedKey& key, const Value& value,
                                               const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::SetRequest>(*handle_, write));
  *request.mutable_key() = ToProto(key);
  return VersionOf(
      Upload(*handle_->connection, &Stub::PrepareAsyncSet, request, value, write.call));
}

absl::StatusOr<uint64_t> RemoteTensorDict::Update(const TensorDict& other,
                                                  const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::UpdateRequest>(*handle_, write));
  return VersionOf(
      Upload(*handle_->connection, &Stub::PrepareAsyncUpdate, request, other, write.call));
}

absl::StatusOr<uint64_t> RemoteTensorDict::UpdateFrom(const RemoteTensorDict& source,
                                                      const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::UpdateRequest>(*handle_, write));
  return VersionOf(
      UploadFrom(*handle_->connection, &Stub::PrepareAsyncUpdate, request, source, write.call));
}

absl::StatusOr<uint64_t> RemoteTensorDict::RenameKey(const NestedKey& old_key,
                                                     const NestedKey& new_key,
                                                     RenameOptions options,
                                                     const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::EditKeysRequest>(*handle_, write));
  *request.mutable_rename()->mutable_old_key() = ToProto(old_key);
  *request.mutable_rename()->mutable_new_key() = ToProto(new_key);
  request.mutable_rename()->set_safe(options.safe);
  return EditKeys(*handle_, request, write);
}

absl::StatusOr<uint64_t> RemoteTensorDict::SelectInPlace(const std::vector<NestedKey>& keys,
                                                         SelectOptions options,
                                                         const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::EditKeysRequest>(*handle_, write));
  *request.mutable_select() = ToProto(SelectStep{keys, options}).select();
  return EditKeys(*handle_, request, write);
}

absl::StatusOr<uint64_t> RemoteTensorDict::ExcludeInPlace(const std::vector<NestedKey>& keys,
                                                          const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::EditKeysRequest>(*handle_, write));
  *request.mutable_exclude()->mutable_keys() = ToProto(keys);
  return EditKeys(*handle_, request, write);
}

absl::StatusOr<uint64_t> RemoteTensorDict::Delete(const NestedKey& key,
                                                  const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::DeleteKeyRequest>(*handle_, write));
  *request.mutable_key() = ToProto(key);
  return VersionOf(
      CallUnary(*handle_->connection, &Stub::PrepareAsyncDeleteKey, request, write.call));
}

absl::StatusOr<uint64_t> RemoteTensorDict::SetRows(const RowIndex& rows, const TensorDict& values,
                                                   const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::SetRowsRequest>(*handle_, write));
  *request.mutable_rows() = ToProto(ViewStep(rows));
  return VersionOf(
      Upload(*handle_->connection, &Stub::PrepareAsyncSetRows, request, values, write.call));
}

absl::StatusOr<UpdatedRows> RemoteTensorDict::UpdateRows(absl::Span<const int64_t> ids,
                                                         const TensorDict& values,
                                                         const WriteOptions& write) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::UpdateRowsRequest>(*handle_, write));
  request.mutable_ids()->Assign(ids.begin(), ids.end());
  TD_ASSIGN_OR_RETURN(
      const v1::UpdateRowsResponse response,
      Upload(*handle_->connection, &Stub::PrepareAsyncUpdateRows, request, values, write.call));
  return UpdatedRows{response.version(), response.skipped_count()};
}

absl::StatusOr<RemoteTensorDict> RemoteTensorDict::Take(int64_t count,
                                                        const TakeOptions& options) const {
  TD_ASSIGN_OR_RETURN(auto request, Writing<v1::TakeRequest>(*handle_, {}));
  request.set_count(count);
  if (options.save_as) {
    TD_RETURN_IF_ERROR(handle_->CheckCanSaveAs(*options.save_as));
    request.set_save_as(*options.save_as);
  }
  TD_ASSIGN_OR_RETURN(const v1::TakeResponse response,
                      CallWaiting(*handle_->connection, &Stub::PrepareAsyncTake, request,
                                  options.timeout, options.call));
  if (response.has_result()) handle_->connection->Acknowledge(response.result());
  return response.has_result() ? handle_->ToResult(response.result())
                               : Handle::ToName(handle_->connection, request.save_as());
}

absl::Status RemoteTensorDict::Lock(const CallOptions& call) const {
  return SetLock(*handle_, true, call);
}
absl::Status RemoteTensorDict::Unlock(const CallOptions& call) const {
  return SetLock(*handle_, false, call);
}

}  // namespace tdserve
