#include "server/durability/held_appends.h"

#include <algorithm>

#include "core/base/errors.h"
#include "server/durability/kept_replies.h"
#include "tdserve/v1/replay.pb.h"
#include "tdserve/v1/service.pb.h"

namespace tdserve {
namespace {

constexpr size_t kMaxKnownBytes = size_t{1} << 20;

// Not one that creates its name.
bool IsWholeAppend(const v1::LogFrame& message) {
  const v1::LoggedWrite& write = message.write();
  return !message.has_more() &&
         (write.method() == "Append" || write.method() == "AppendToReplay") &&
         write.new_names().empty() && !write.has_lease() && !write.has_content() &&
         !write.is_removal();
}

// Only if its request has no fields but those known to be harmless. `inferred`, for one, is not:
// the dtype that such an entry gets depends on which values come together.
//
// A replay buffer gives new rows its largest priority by default. That stays the largest however
// many rows are dropped, so it is the same for all of a run.
bool MayBeJoined(const v1::LoggedWrite& write) {
  if (write.method() == "Append") {
    v1::AppendRequest request;
    if (!request.ParseFromString(write.request())) return false;
    request.clear_name();
    request.clear_max_rows();
    request.clear_keep_shared();
    return request.ByteSizeLong() == 0;
  }
  v1::AppendToReplayRequest request;
  if (!request.ParseFromString(write.request())) return false;
  request.clear_name();
  request.clear_timeout_ms();
  if (request.priorities_size() == 1) request.clear_priorities();  // One for all rows.
  return request.ByteSizeLong() == 0;
}

}  // namespace

bool HeldAppends::Hold(const v1::LogFrame& message, const FrameBytes& frame,
                       const LogProgress& before) {
  if (!IsWholeAppend(message)) return false;
  const v1::LoggedWrite& write = message.write();
  const DenseRows* rows = RowsOf(message, frame);
  const Run* run = rows != nullptr ? RunFor(write, *rows) : nullptr;
  if (run == nullptr) return false;
  const v1::LoggedCaller& caller = write.caller();
  appends_.push_back({run->number, frame, rows, before, !write.request_id().empty(),
                      write.has_caller(), caller.name_hash(), caller.call_number()});
  if (write.has_caller()) {
    uint64_t& start = round_starts_[caller.name_hash()];
    start = std::max(start, KeptReplies::StartOfRound(write.request_id(), caller.call_number()));
  }
  return true;
}

const DenseRows* HeldAppends::RowsOf(const v1::LogFrame& message, const FrameBytes& frame) {
  const auto [known, is_new] = known_rows_.try_emplace(message.value());
  std::optional<DenseRows>& rows = known->second;
  if (is_new) {
    known_bytes_ += message.value().size();
    if (v1::ValueChunk chunk; chunk.ParseFromString(message.value()))
      rows = DenseRows::Of(std::move(chunk), frame.payload);
  }
  return rows && rows->payload_bytes() == std::ssize(frame.payload) ? &*rows : nullptr;
}

const HeldAppends::Run* HeldAppends::RunFor(const v1::LoggedWrite& write, const DenseRows& rows) {
  if (const auto last = last_runs_.find(write.name()); last != last_runs_.end()) {
    const Run& run = last->second;
    if (run.method == write.method() && run.request == write.request() &&
        run.on_host == write.on_host() && run.rows->IsLike(rows))
      return &run;
  }
  if (!MayBeJoined(write)) return nullptr;
  return &(last_runs_[write.name()] = {++run_count_, write.method(), write.request(),
                                       write.on_host(), &rows});
}

// By the rule of KeptReplies.
bool HeldAppends::NeedsReply(const Append& append) const {
  return append.has_caller ? append.call_number >= round_starts_.at(append.caller)
                           : append.has_request_id;
}

size_t HeldAppends::CountJoinable(absl::Span<const Append> appends) const {
  const auto* const end = std::ranges::find_if(appends, [&](const Append& append) {
    return append.run_number != appends.front().run_number || NeedsReply(append);
  });
  return std::max<size_t>(end - appends.begin(), 1);
}

absl::Status HeldAppends::Flush(LogProgress& progress) {
  if (!std::ranges::is_sorted(appends_, {}, &Append::run_number))
    std::ranges::stable_sort(appends_, {}, &Append::run_number);
  const absl::Status status = ApplyAll(progress);
  appends_.clear();
  last_runs_.clear();
  round_starts_.clear();
  if (known_bytes_ > kMaxKnownBytes) {
    known_rows_.clear();
    known_bytes_ = 0;
  }
  return status;
}

absl::Status HeldAppends::ApplyAll(LogProgress& progress) const {
  absl::Status failure;
  for (absl::Span<const Append> rest = appends_; !rest.empty();) {
    const absl::Span<const Append> next = rest.first(CountJoinable(rest));
    rest.remove_prefix(next.size());
    if (failure.ok() && next.size() > 1 && ApplyAsOne(next).ok()) continue;
    // Singly they need less memory, or show which is at fault. After that one, those that lie
    // before it in the log are still tried, since the log can only be dropped from its first fault.
    for (const Append& append : next) {
      if (!failure.ok() && append.before.write_count > progress.write_count) break;
      if (const absl::Status status = ApplyAsOne({&append, 1}); !status.ok()) {
        failure = status;
        progress = append.before;
      }
    }
  }
  return failure;
}

absl::Status HeldAppends::ApplyAsOne(absl::Span<const Append> appends) const {
  v1::LogFrame last;
  if (!last.ParseFromString(appends.back().frame.message))
    return Malformed("a frame has no message");
  v1::LoggedWrite& write = *last.mutable_write();
  if (appends.size() > 1) {
    if (!reading_.may_join(write.name())) return Malformed("the name takes no joined appends");
    write.clear_request_id();
    write.clear_caller();
  }
  std::vector<DenseRows::Part> parts;
  parts.reserve(appends.size());
  for (const Append& append : appends) parts.push_back({append.rows, append.frame.payload});
  TD_ASSIGN_OR_RETURN(const Value value, DenseRows::Join(parts, reading_.DeviceOf(write)));
  return reading_.apply(write, value);
}

}  // namespace tdserve
