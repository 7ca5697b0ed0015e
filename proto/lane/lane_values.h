#pragma once

#include "core/base/errors.h"
#include "proto/codec/value_stream.h"
#include "proto/lane/lane.h"

// Messages that carry a value, as frames: their payloads travel beside them, and not inside.

namespace tdserve {

// Returns the bytes that it has sent. `message` is left without its payload.
template <typename Message>
absl::StatusOr<size_t> SendMessage(Lane& lane, Lane::Kind kind, Message& message) {
  absl::Cord payload;
  if constexpr (requires { message.mutable_value()->clear_payload(); }) {
    if (!message.value().payload().empty()) {
      payload = message.value().payload();
      message.mutable_value()->clear_payload();
      if (message.value().ByteSizeLong() == 0) message.clear_value();
    }
  }
  const std::string bytes = message.SerializeAsString();
  TD_RETURN_IF_ERROR(lane.Send(kind, bytes, payload));
  return bytes.size() + payload.size();
}

// Gives `reader` the payload of the frame that has just been received. Host tensors are filled
// straight from the socket.
absl::Status ReadPayloadInto(ValueReader& reader, Lane& lane);

}  // namespace tdserve
