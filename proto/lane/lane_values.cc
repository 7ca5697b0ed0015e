#include "proto/lane/lane_values.h"

namespace tdserve {

absl::Status ReadPayloadInto(ValueReader& reader, Lane& lane) {
  while (lane.payload_left() > 0) {
    TD_ASSIGN_OR_RETURN(const std::string_view bytes, lane.ReadPayload(reader.NextRoom()));
    TD_RETURN_IF_ERROR(reader.AddPayload(bytes));
  }
  return absl::OkStatus();
}

}  // namespace tdserve
