// The steps of a view, to and from their messages.

#include <algorithm>

#include <absl/functional/overload.h>

#include "core/base/errors.h"
#include "core/base/limits.h"
#include "proto/codec/convert.h"

namespace tdserve {
namespace {

using Numbers = google::protobuf::RepeatedField<int64_t>;

std::vector<int64_t> ListOf(const Numbers& numbers) { return {numbers.begin(), numbers.end()}; }

void SetList(const std::vector<int64_t>& list, Numbers& numbers) {
  numbers.Assign(list.begin(), list.end());
}

void SetRows(const RowIndex& index, v1::Step& step) {
  std::visit(absl::Overload{
                 [&](int64_t row) { step.set_row(row); },
                 [&](const Slice& slice) {
                   v1::Step::Slice& message = *step.mutable_slice();
                   if (slice.start) message.set_start(*slice.start);
                   if (slice.stop) message.set_stop(*slice.stop);
                   message.set_step(slice.step);
                 },
                 [&](const std::vector<int64_t>& rows) {
                   SetList(rows, *step.mutable_rows()->mutable_rows());
                 },
                 [&](const std::vector<bool>& mask) {
                   step.mutable_mask()->mutable_keep()->Assign(mask.begin(), mask.end());
                 },
             },
             index.variant());
}

Slice SliceOf(const v1::Step::Slice& message) {
  Slice slice;
  if (message.has_start()) slice.start = message.start();
  if (message.has_stop()) slice.stop = message.stop();
  if (message.has_step()) slice.step = message.step();
  return slice;
}

void SetRanges(const std::vector<NarrowRange>& ranges, v1::Step::Narrow& narrow) {
  for (const NarrowRange& range : ranges) {
    v1::Step::Narrow::Range& message = *narrow.add_ranges();
    *message.mutable_key() = ToProto(range.key);
    message.set_dim(range.dim);
    message.set_start(range.start);
    message.set_length(range.length);
  }
}

ViewStep NarrowOf(const v1::Step::Narrow& message) {
  NarrowStep narrow;
  for (const v1::Step::Narrow::Range& range : message.ranges())
    narrow.ranges.push_back({FromProto(range.key()), range.dim(), range.start(), range.length()});
  return narrow;
}

void SetBatchStep(const BatchStep& step, v1::Step& message) {
  std::visit(
      absl::Overload{
          [&](const AlongStep& along) {
            message.mutable_along()->set_dim(along.dim);
            SetRows(along.index, *message.mutable_along()->mutable_pick());
          },
          [&](const PointsStep& points) {
            SetList(points.dims, *message.mutable_points()->mutable_dims());
            for (const std::vector<int64_t>& list : points.positions)
              SetList(list, *message.mutable_points()->add_positions()->mutable_rows());
          },
          [&](const ReshapeStep& reshape) {
            SetList(reshape.sizes, *message.mutable_reshape()->mutable_sizes());
          },
          [&](const FlattenStep& flatten) {
            message.mutable_flatten()->set_start_dim(flatten.start_dim);
            message.mutable_flatten()->set_end_dim(flatten.end_dim);
          },
          [&](const UnflattenStep& unflatten) {
            message.mutable_unflatten()->set_dim(unflatten.dim);
            SetList(unflatten.sizes, *message.mutable_unflatten()->mutable_sizes());
          },
          [&](const SqueezeStep& squeeze) {
            v1::Step::Squeeze& fields = *message.mutable_squeeze();
            if (squeeze.dim) fields.set_dim(*squeeze.dim);
          },
          [&](const UnsqueezeStep& unsqueeze) { message.set_unsqueeze(unsqueeze.dim); },
          [&](const NarrowStep& narrow) { SetRanges(narrow.ranges, *message.mutable_narrow()); },
      },
      step);
}

absl::StatusOr<ViewStep> AlongOf(const v1::Step::Along& along) {
  TD_ASSIGN_OR_RETURN(ViewStep pick, FromProto(along.pick()));
  auto* index = std::get_if<RowIndex>(&pick);
  if (index == nullptr) return Malformed("a step along a dimension picks no positions");
  return AlongStep{along.dim(), std::move(*index)};
}

ViewStep PointsOf(const v1::Step::Points& message) {
  PointsStep points{.dims = ListOf(message.dims())};
  for (const v1::Step::Rows& list : message.positions())
    points.positions.push_back(ListOf(list.rows()));
  return points;
}

}  // namespace

v1::Step ToProto(const ViewStep& step) {
  v1::Step message;
  std::visit(absl::Overload{
                 [&](const DescendStep& at) { *message.mutable_at() = ToProto(at.key); },
                 [&](const RowIndex& index) { SetRows(index, message); },
                 [&](const SelectStep& select) {
                   *message.mutable_select()->mutable_keys() = ToProto(select.keys);
                   message.mutable_select()->set_allow_missing(!select.options.strict);
                 },
                 [&](const ExcludeStep& exclude) {
                   *message.mutable_exclude()->mutable_keys() = ToProto(exclude.keys);
                 },
                 [&](const BatchStep& batch_step) { SetBatchStep(batch_step, message); },
             },
             step);
  return message;
}

absl::StatusOr<ViewStep> FromProto(const v1::Step& step) {
  const int dims = std::max({step.reshape().sizes_size(), step.unflatten().sizes_size(),
                             step.points().dims_size(), step.points().positions_size()});
  TD_RETURN_IF_ERROR(CheckLimit(&Limits::max_rank, dims, "dimensions"));
  switch (step.step_case()) {
    case v1::Step::kAt:
      return DescendStep{FromProto(step.at())};
    case v1::Step::kRow:
      return RowIndex(step.row());
    case v1::Step::kSlice:
      return RowIndex(SliceOf(step.slice()));
    case v1::Step::kRows:
      return RowIndex::Rows(ListOf(step.rows().rows()));
    case v1::Step::kMask:
      return RowIndex::Mask(
          std::vector<bool>(step.mask().keep().begin(), step.mask().keep().end()));
    case v1::Step::kSelect:
      return SelectStep{FromProto(step.select().keys()),
                        {.strict = !step.select().allow_missing()}};
    case v1::Step::kExclude:
      return ExcludeStep{FromProto(step.exclude().keys())};
    case v1::Step::kAlong:
      return AlongOf(step.along());
    case v1::Step::kPoints:
      return PointsOf(step.points());
    case v1::Step::kReshape:
      return ReshapeStep{ListOf(step.reshape().sizes())};
    case v1::Step::kFlatten:
      return FlattenStep{step.flatten().start_dim(), step.flatten().end_dim()};
    case v1::Step::kUnflatten:
      return UnflattenStep{step.unflatten().dim(), ListOf(step.unflatten().sizes())};
    case v1::Step::kSqueeze:
      return SqueezeStep{step.squeeze().has_dim() ? std::optional(step.squeeze().dim())
                                                  : std::nullopt};
    case v1::Step::kUnsqueeze:
      return UnsqueezeStep{step.unsqueeze()};
    case v1::Step::kNarrow:
      return NarrowOf(step.narrow());
    case v1::Step::STEP_NOT_SET:
      break;
  }
  return Malformed("a step of the view is empty or unknown");
}

absl::Status CheckWritable(const v1::View& view) {
  if (view.steps().empty()) return absl::OkStatus();
  return Error(Reason::kReadOnly, "a view is read-only; write to the name, or to a snapshot");
}

}  // namespace tdserve
