#include "core/replay/weight_tree.h"

#include <algorithm>
#include <array>

#include "core/base/check.h"

namespace tdserve {

WeightTree::WeightTree(std::vector<double> weights) : weights_(std::move(weights)) {
  const auto parents_of = [](int64_t count) {
    return std::max<int64_t>((count + kChildren - 1) / kChildren, 1);
  };
  int64_t count = parents_of(std::ssize(weights_));
  weights_.resize(count * kChildren);
  positive_count_ = std::ssize(weights_) - std::ranges::count(weights_, 0.0);
  for (bool is_root = false; !is_root; count = parents_of(count)) {
    is_root = count == 1;
    levels_.emplace_back(parents_of(count) * kChildren);
    for (int64_t node = 0; node < count; ++node) Compute(levels_.size() - 1, node);
  }
}

void WeightTree::Compute(size_t level, int64_t node) {
  Node own;
  for (int64_t child = node * kChildren; child < (node + 1) * kChildren; ++child) {
    if (level == 0 && weights_[child] == 0) continue;
    const Node part = level == 0 ? Node{weights_[child], weights_[child], weights_[child]}
                                 : levels_[level - 1][child];
    own = {own.sum + part.sum, std::max(own.max, part.max),
           std::min(own.min_positive, part.min_positive)};
  }
  levels_[level][node] = own;
}

void WeightTree::Set(int64_t slot, double weight) {
  positive_count_ += (weight > 0 ? 1 : 0) - (weights_[slot] > 0 ? 1 : 0);
  weights_[slot] = weight;
  if (stale_.empty() || stale_.back() != slot / kChildren) stale_.push_back(slot / kChildren);
}

void WeightTree::Refresh() {
  std::vector<int64_t> stale = std::exchange(stale_, {});
  std::ranges::sort(stale);
  for (size_t level = 0; level < levels_.size(); ++level) {
    stale.erase(std::ranges::unique(stale).begin(), stale.end());
    for (int64_t& node : stale) {
      Compute(level, node);
      node /= kChildren;
    }
  }
}

// All descend one level at a time, and without a branch that depends on the mass, so that their
// waits for memory overlap.
std::vector<int64_t> WeightTree::FindEach(std::vector<double> masses) const {
  TD_DCHECK(stale_.empty() && sum() > 0) << "a draw needs fresh sums, and something to draw";
  std::vector<int64_t> nodes(masses.size());
  const auto descend = [&](const auto& weight_of) {
    constexpr size_t kDrawsAhead = 12;
    for (size_t i = 0; i < nodes.size(); ++i) {
      const int64_t later = nodes[std::min(i + kDrawsAhead, nodes.size() - 1)] * kChildren;
      for (int64_t child = 0; child < kChildren; child += 2)
        __builtin_prefetch(&weight_of(later + child + 1));
      __builtin_prefetch(&weight_of(later));
      const int64_t first = nodes[i] * kChildren;
      std::array<double, kChildren + 1> before{};
      int64_t passed = 0;
      for (int64_t child = 0; child < kChildren; ++child) {
        before[child + 1] = before[child] + weight_of(first + child);
        passed += static_cast<int64_t>(before[child + 1] <= masses[i]);
      }
      masses[i] -= before[passed];
      // If rounding leaves some mass over, the last child that has any weight takes it.
      if (passed == kChildren) {
        masses[i] = std::numeric_limits<double>::infinity();
        for (--passed; weight_of(first + passed) == 0;) --passed;
      }
      nodes[i] = first + passed;
    }
  };
  for (size_t level = levels_.size() - 1; level-- > 0;)
    descend([&children = levels_[level]](int64_t child) -> const double& {
      return children[child].sum;
    });
  descend([&](int64_t child) -> const double& { return weights_[child]; });
  return nodes;
}

}  // namespace tdserve
