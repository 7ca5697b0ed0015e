#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace tdserve {

// Weights that are not negative, with their sum and extremes at hand, for drawing in proportion.
//
// A node is always computed anew from its children, and never adjusted by a difference. So the tree
// depends on its present weights alone, and rounding errors cannot build up.
class WeightTree {
 public:
  static constexpr int64_t kBytesPerWeight = 12;

  WeightTree() : WeightTree(std::vector<double>()) {}
  explicit WeightTree(std::vector<double> weights);

  double operator[](int64_t slot) const { return weights_[slot]; }

  int64_t positive_count() const { return positive_count_; }

  // These go by the weights as they were at the last Refresh.
  double sum() const { return levels_.back()[0].sum; }
  double max() const { return levels_.back()[0].max; }
  double min_positive() const { return levels_.back()[0].min_positive; }

  void Set(int64_t slot, double weight);
  void Refresh();

  // The slot in which the running sum passes `mass`. Its weight is positive, however the sums were
  // rounded, provided that any is.
  int64_t Find(double mass) const { return FindEach({mass})[0]; }
  std::vector<int64_t> FindEach(std::vector<double> masses) const;

 private:
  // A node's weights fill one cache line.
  static constexpr int64_t kChildren = 8;

  struct Node {
    double sum = 0;
    double max = 0;
    double min_positive = std::numeric_limits<double>::infinity();
  };

  void Compute(size_t level, int64_t node);

  std::vector<double> weights_;
  int64_t positive_count_ = 0;
  std::vector<std::vector<Node>> levels_;  // From the weights' parents up to the root.
  std::vector<int64_t> stale_;             // Nodes of the first level.
};

}  // namespace tdserve
