#pragma once

#include "core/ops/get.h"
#include "proto/codec/convert.h"
#include "proto/codec/value_stream.h"
#include "server/handlers/handlers.h"

// What the handlers' files share for reading requests and making replies.

namespace tdserve {

template <typename Request>
std::optional<uint64_t> ExpectedVersion(const Request& request) {
  return request.has_expected_version() ? std::optional(request.expected_version()) : std::nullopt;
}

template <typename Response>
absl::StatusOr<Response> WithVersion(const absl::StatusOr<uint64_t>& version) {
  TD_RETURN_IF_ERROR(version.status());
  Response response;
  response.set_version(*version);
  return response;
}

// Streams `value`; the first message starts as `first`.
template <typename Response>
absl::StatusOr<Producer<Response>> StreamValue(Response first, const Value& value,
                                               const Pieces& pieces = {}) {
  TD_ASSIGN_OR_RETURN(const std::shared_ptr<ValueWriter> writer,
                      ValueWriter::Create(value, pieces));
  return Producer<Response>{
      [first = std::move(first), writer](Response& response) mutable -> absl::StatusOr<bool> {
        response = std::exchange(first, {});
        TD_RETURN_IF_ERROR(writer->Next(*response.mutable_value()));
        return !writer->done();
      },
      [writer] { writer->Pause(); }};
}

template <typename Response, typename Request, typename Edit>
absl::StatusOr<Upload<Response>> Handlers::Updating(const Request& request, Store::Change change,
                                                    Edit edit) {
  const std::optional<uint64_t> expected = ExpectedVersion(request);
  TD_ASSIGN_OR_RETURN(const auto device, store_.CheckUpdate(request.name(), change, expected));
  return Upload<Response>{device.value_or(device_),
                          [this, name = request.name(), change, expected,
                           edit = std::move(edit)](const Value& value) -> absl::StatusOr<Response> {
                            Response response;
                            TD_ASSIGN_OR_RETURN(
                                const uint64_t version,
                                store_.Update(name, change, expected, [&](Table& table) {
                                  return edit(table, value, response);
                                }));
                            response.set_version(version);
                            return response;
                          }};
}

}  // namespace tdserve
