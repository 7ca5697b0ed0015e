#pragma once

#include <cstdint>
#include <random>

#include "tdserve/tensor_dict.h"

namespace tdserve {

// Seeded random tensordicts with every kind of entry and every dtype.
class RandomTrees {
 public:
  struct Options {
    bool lazy_stacks = true;
    bool empty_tensordicts = true;
  };

  RandomTrees(uint32_t seed, Options options) : random_(seed), options_(options) {}

  // Names hold dots, but no slashes.
  TensorDict Tree(const Shape& batch_size, int depth = 0);

  Shape BatchSize();
  int64_t Below(int64_t bound) {
    return std::uniform_int_distribution<int64_t>(0, bound - 1)(random_);
  }

 private:
  Value Entry(const Shape& batch_size, int depth);
  at::Tensor Tensor(const Shape& shape);
  NonTensorValue Plain(int depth);

  std::mt19937 random_;
  Options options_;
};

}  // namespace tdserve
