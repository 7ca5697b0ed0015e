#pragma once

#include "proto/codec/convert.h"
#include "tdserve/queue_types.h"
#include "tdserve/v1/queue.pb.h"

// As convert.h, for queues.

namespace tdserve {

v1::RowKeys ToProto(const RowKeys& keys);
absl::StatusOr<RowKeys> FromProto(const v1::RowKeys& keys);

// A value that is no bool, number or string is sent as none, which the server refuses.
v1::Condition ToProto(const Condition& condition);
absl::StatusOr<Condition> FromProto(const v1::Condition& condition);

v1::QueueSettings ToProto(const QueueSettings& settings);
// What `settings` lacks comes from `defaults`.
QueueSettings FromProto(const v1::QueueSettings& settings, QueueSettings defaults);

// These fill and read only the request's fields that WorkQuery has.
v1::TakeWorkRequest ToProto(const WorkQuery& query);
absl::StatusOr<WorkQuery> FromProto(const v1::TakeWorkRequest& request);

v1::CountQueueResponse ToProto(const QueueCounts& counts);
absl::StatusOr<QueueCounts> FromProto(const v1::CountQueueResponse& counts, c10::Device device);

}  // namespace tdserve
