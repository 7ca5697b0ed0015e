#pragma once

#include "proto/codec/convert.h"
#include "tdserve/replay_types.h"
#include "tdserve/v1/replay.pb.h"

// As convert.h, for replay buffers.

namespace tdserve {

v1::ReplaySettings ToProto(const ReplaySettings& given);
// What `settings` lacks comes from `defaults`.
ReplaySettings FromProto(const v1::ReplaySettings& settings, ReplaySettings defaults);

v1::CountReplayResponse ToProto(const ReplayCounts& counts);
ReplayCounts FromProto(const v1::CountReplayResponse& counts);

}  // namespace tdserve
