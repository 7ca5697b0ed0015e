#pragma once

#include "client/cpp/handle.h"
#include "proto/codec/convert.h"

// The requests and replies of the calls that can be made both alone and in a pipeline.

namespace tdserve {

inline v1::GetRequest Getting(const Handle& handle, const NestedKey& key,
                              const GetOptions& options) {
  auto request = handle.Reading<v1::GetRequest>();
  *request.mutable_key() = ToProto(key);
  request.set_has_default(options.default_value.has_value());
  request.set_form(ToProto(options.as));
  if (options.as == GetAs::kPaddedTensor) *request.mutable_padding() = ToProto(options.padding);
  return request;
}

inline v1::PutRequest Putting(std::string_view name, const PutOptions& options) {
  v1::PutRequest request;
  SetDestination(name, options, request);
  if (options.placement == Placement::kHost) request.set_placement(v1::PLACEMENT_HOST);
  request.mutable_metadata()->insert(options.metadata.begin(), options.metadata.end());
  return request;
}

inline v1::AppendRequest Appending(std::string_view name, const AppendOptions& options) {
  auto request = On<v1::AppendRequest>(name);
  SetExpectedVersion(options, request);
  if (options.max_rows) request.set_max_rows(*options.max_rows);
  request.set_keep_shared(options.keep_shared);
  return request;
}

inline Appended AppendedBy(const v1::AppendResponse& response) {
  return {response.version(), response.row_count(), response.first_row_id()};
}

}  // namespace tdserve
