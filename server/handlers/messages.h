#pragma once

#include <random>

#include "core/ops/get.h"
#include "proto/codec/convert.h"
#include "proto/codec/value_stream.h"
#include "server/handlers/handlers.h"

// What the handlers' files share for reading requests and making replies.

namespace tdserve::handlers {

absl::StatusOr<std::vector<ViewStep>> StepsOf(const v1::View& view);

// The newest version of the view's name, with the view's content.
absl::StatusOr<Version> Resolve(const Context& context, const v1::View& view, const Demand& demand);

// As Store::AddResult.
absl::StatusOr<v1::Result> AddResult(const Context& context, const Table& content, uint64_t version,
                                     absl::Duration unused_for = {});

template <typename Request>
std::optional<uint64_t> ExpectedVersion(const Request& request) {
  return request.has_expected_version() ? std::optional(request.expected_version()) : std::nullopt;
}

template <typename Request>
std::optional<bool> DurableOf(const Request& request) {
  return request.has_durable() ? std::optional(request.durable()) : std::nullopt;
}

// Infinite if the request has none. kInvalidValue if it is negative.
template <typename Request>
absl::StatusOr<absl::Duration> TimeoutOf(const Request& request) {
  if (request.timeout_ms() < 0) return Error(Reason::kInvalidValue, "the timeout is negative");
  return request.has_timeout_ms() ? absl::Milliseconds(request.timeout_ms())
                                  : absl::InfiniteDuration();
}

template <typename Request>
uint64_t SeedOf(const Request& request) {
  thread_local std::mt19937_64 seeds(std::random_device{}());
  return request.has_seed() ? request.seed() : seeds();
}

template <typename Response>
absl::StatusOr<Response> WithVersion(const absl::StatusOr<uint64_t>& version) {
  TD_RETURN_IF_ERROR(version.status());
  Response response;
  response.set_version(*version);
  return response;
}

// These two stream a value; the first message starts as `first`.
template <typename Response>
absl::StatusOr<Producer<Response>> StreamParts(Response first, Disassembled parts) {
  TD_ASSIGN_OR_RETURN(const std::shared_ptr<ValueWriter> writer, ValueWriter::Of(std::move(parts)));
  return Producer<Response>{
      [first = std::move(first), writer](Response& response) mutable -> absl::StatusOr<bool> {
        response = std::exchange(first, {});
        TD_RETURN_IF_ERROR(writer->Next(*response.mutable_value()));
        return !writer->done();
      },
      [writer] { writer->Pause(); }};
}

template <typename Response>
absl::StatusOr<Producer<Response>> StreamValue(Response first, const Value& value,
                                               const Pieces& pieces = {}) {
  TD_ASSIGN_OR_RETURN(Disassembled parts, Disassemble(value, pieces));
  return StreamParts(std::move(first), std::move(parts));
}

template <typename Request>
InferredKeys InferredKeysOf(const Request& request) {
  InferredKeys keys;
  for (const v1::Inferred& entry : request.inferred()) {
    keys.Add(FromProto(entry.key()), {FromProto(entry.item_tag()), entry.item_dims()});
    if (entry.narrows_to_float32()) keys.AddWideFloats(FromProto(entry.key()));
  }
  return keys;
}

// The content of the view as one tensordict on `device`, for a write to keep.
absl::StatusOr<Value> ReadSource(const Context& context, const v1::View& view, c10::Device device);

// What an upload has in place of a value; none if a value follows.
template <typename Request>
absl::StatusOr<Value> SourceOf(const Context& context, const Request& request, c10::Device device) {
  if (!request.has_source()) return Value();
  if (request.has_value()) return Malformed("an upload has both a source and a value");
  return ReadSource(context, request.source(), device);
}

// An upload that commits with `edit(table, value, response)`.
template <typename Response, typename Request, typename Edit>
absl::StatusOr<Upload<Response>> Updating(const Context& context, const Request& request,
                                          Store::Change change, Edit edit) {
  const std::optional<uint64_t> expected = ExpectedVersion(request);
  TD_ASSIGN_OR_RETURN(const auto device,
                      context.store.CheckUpdate(request.name(), change, expected));
  TD_ASSIGN_OR_RETURN(Value source, SourceOf(context, request, device.value_or(context.device)));
  return Upload<Response>{device.value_or(context.device),
                          [&context, name = request.name(), change, expected,
                           edit = std::move(edit)](const Value& value) -> absl::StatusOr<Response> {
                            Response response;
                            TD_ASSIGN_OR_RETURN(
                                const uint64_t version,
                                context.store.Update(name, change, expected, [&](Table& table) {
                                  return edit(table, value, response);
                                }));
                            response.set_version(version);
                            return response;
                          },
                          std::move(source)};
}

}  // namespace tdserve::handlers
