#include "core/base/limits.h"

#include <algorithm>
#include <array>
#include <utility>

#include "tdserve/status.h"

namespace tdserve {
namespace {

using enum LimitFlag::Range;

constexpr auto kFlags = std::to_array<LimitFlag>({
    {&Limits::max_bytes, "max-bytes", kSize, "Tensors on the device; 0 follows its memory"},
    {&Limits::max_host_bytes, "max-host-bytes", kSize,
     "Tensors on the host, beside a GPU; 0 follows its memory"},
    {&Limits::max_metadata_bytes, "max-metadata-bytes", kSize,
     "Keys, shapes and non-tensor data; 0 follows the host's memory"},
    {&Limits::max_names, "max-names", kCount, "Stored names"},
    {&Limits::max_results, "max-results", kCount, "Live results"},
    {&Limits::max_name_bytes, "max-name-bytes", kUpToDefault, "Bytes in a stored name"},
    {&Limits::max_key_bytes, "max-key-bytes", kUpToDefault, "Bytes in each name of a key"},
    {&Limits::max_key_depth, "max-key-depth", kUpToDefault, "Levels of nesting and stacking"},
    {&Limits::max_rank, "max-rank", kUpToDefault, "Dimensions of a shape"},
    {&Limits::max_entries, "max-entries", kUpToDefault,
     "Entries in an upload, counting every member's"},
    {&Limits::max_non_tensor_values, "max-non-tensor-values", kUpToDefault,
     "Values in a non-tensor entry"},
    {&Limits::max_key_sets, "max-key-sets", kUpToDefault, "Key sets in a split"},
    {&Limits::max_batch_size, "max-batch-size", kCount,
     "The product of a tensordict's batch sizes"},
    {&Limits::max_index_rows, "max-index-rows", kCount, "Rows that a call lists, draws or writes"},
    {&Limits::max_view_steps, "max-view-steps", kCount, "Steps in a view"},
    {&Limits::max_uploads, "max-uploads", kCount, "Uploads under way"},
    {&Limits::max_downloads, "max-downloads", kCount, "Downloads under way"},
    {&Limits::max_waiters, "max-waiters", kCount, "Calls of wait, take and checkpoint under way"},
    {&Limits::max_kept_replies, "max-kept-replies", kCount, "Replies kept for retries"},
    {&Limits::max_queued_calls, "max-queued-calls", kCount, "Calls that wait for a worker"},
    {&Limits::max_queue_columns, "max-queue-columns", kUpToDefault, "Columns of a queue"},
    {&Limits::max_consumers, "max-consumers", kUpToDefault, "Consumers of a queue"},
    {&Limits::max_lanes, "max-lanes", kCount, "Open lanes; further clients use gRPC"},
});

constexpr Limits kDefaults;
constexpr int64_t kMaxCount = int64_t{1} << 56;

thread_local const Limits* current_limits = &kDefaults;

}  // namespace

absl::Span<const LimitFlag> LimitFlags() { return kFlags; }

absl::Status Limits::Validate() const {
  for (const LimitFlag& flag : kFlags) {
    const int64_t least = flag.range == kSize ? 0 : 1;
    const int64_t most = flag.range == kUpToDefault ? kDefaults.*flag.limit : kMaxCount;
    if (const int64_t value = this->*flag.limit; value < least || value > most) {
      return Error(Reason::kInvalidValue, "--", flag.name, " must be from ", least, " to ", most,
                   ", got ", value);
    }
  }
  if (idle_timeout > absl::ZeroDuration()) return absl::OkStatus();
  return Error(Reason::kInvalidValue, "--idle-timeout must be positive");
}

LimitScope::LimitScope(const Limits& limits) : outer_(std::exchange(current_limits, &limits)) {}
LimitScope::~LimitScope() { current_limits = outer_; }

const Limits& CurrentLimits() { return *current_limits; }

absl::Status LimitError(Limit limit, int64_t amount, std::string_view units) {
  return Error(Reason::kLimitExceeded, amount, " ", units, " are more than the limit of ",
               CurrentLimits().*limit, " (--",
               std::ranges::find(kFlags, limit, &LimitFlag::limit)->name, ")");
}

}  // namespace tdserve
