#include "core/ops/view.h"

#include <absl/functional/overload.h>

#include "core/model/lookup.h"
#include "core/ops/key_tree.h"

namespace tdserve {
namespace {

bool ConsumePrefix(Path& path, const NestedKey& prefix) {
  if (path.size() < prefix.size() || path.first(prefix.size()) != Path(prefix.parts()))
    return false;
  path.remove_prefix(prefix.size());
  return true;
}

// Follows a leaf's path through the steps that are still to come.
class DemandTracer {
 public:
  static absl::StatusOr<DemandTracer> Create(absl::Span<const ViewStep> steps,
                                             const Demand& demand) {
    DemandTracer tracer(steps, demand);
    for (const ViewStep& step : steps) {
      KeyTree& tree = tracer.trees_.emplace_back();
      if (const auto* select = std::get_if<SelectStep>(&step)) {
        TD_ASSIGN_OR_RETURN(tree, KeyTree::Of(select->keys));
      } else if (const auto* exclude = std::get_if<ExcludeStep>(&step)) {
        TD_ASSIGN_OR_RETURN(tree, KeyTree::Of(exclude->keys));
      }
    }
    return tracer;
  }

  bool IsRead(Path path, size_t first_step) const {
    for (size_t i = first_step; i < steps_.size(); ++i) {
      const bool survives =
          std::visit(absl::Overload{
                         [&](const DescendStep& step) { return ConsumePrefix(path, step.key); },
                         [&](const RowIndex&) { return true; },
                         [&](const BatchStep&) { return true; },
                         [&](const SelectStep&) { return trees_[i].Covers(path); },
                         [&](const ExcludeStep&) { return !trees_[i].Covers(path); },
                     },
                     steps_[i]);
      if (!survives) return false;
    }
    return demand_->under && ConsumePrefix(path, *demand_->under);
  }

 private:
  DemandTracer(absl::Span<const ViewStep> steps, const Demand& demand)
      : steps_(steps), demand_(&demand) {}

  absl::Span<const ViewStep> steps_;
  const Demand* demand_;
  std::vector<KeyTree> trees_;
};

}  // namespace

absl::StatusOr<LeafFilter> FilterFor(absl::Span<const ViewStep> steps, const Demand& demand) {
  TD_ASSIGN_OR_RETURN(DemandTracer tracer, DemandTracer::Create(steps, demand));
  return [tracer = std::move(tracer)](Path path) { return tracer.IsRead(path, 0); };
}

absl::StatusOr<TensorDict> ApplyView(TensorDict td, absl::Span<const ViewStep> steps,
                                     const Demand& demand) {
  // A step on keys takes time for each member of a lazy stack, so the members are picked first.
  const size_t pick = std::ranges::find_if(steps, PicksRows) - steps.begin();
  if (pick > 0 && pick < steps.size() && std::holds_alternative<RowIndex>(steps[pick]) &&
      !td.members().empty() && td.stack_dim() == 0 && MembersAreAlike(td)) {
    // A bad row, or none, takes the plain way, which reports a bad key first.
    const auto picked = IndexRows(td, std::get<RowIndex>(steps[pick]), {});
    if (picked.ok() && (picked->is_lazy_stack() || picked->batch_dims() < td.batch_dims())) {
      TD_ASSIGN_OR_RETURN(td, ApplyView(*picked, steps.first(pick), demand));
      steps.remove_prefix(pick + 1);
    }
  }
  TD_ASSIGN_OR_RETURN(const DemandTracer tracer, DemandTracer::Create(steps, demand));
  for (size_t i = 0; i < steps.size(); ++i) {
    const LeafFilter is_read = [&](Path path) { return tracer.IsRead(path, i + 1); };
    TD_ASSIGN_OR_RETURN(
        td,
        std::visit(absl::Overload{
                       [&](const DescendStep& step) { return td.At(step.key); },
                       [&](const RowIndex& index) { return IndexRows(td, index, is_read); },
                       [&](const BatchStep& step) { return ApplyBatchStep(td, step, is_read); },
                       [&](const SelectStep& step) { return td.Select(step.keys, step.options); },
                       [&](const ExcludeStep& step) { return td.Exclude(step.keys); },
                   },
                   steps[i]));
  }
  return td;
}

}  // namespace tdserve
