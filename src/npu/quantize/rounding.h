#pragma once

#include <span>
#include <vector>

#include "npu/view.h"

// Rounding each weight to its nearest level ignores that a product's inputs move together. Here the
// error of each is passed on to those not yet rounded, so that the product's own error is least
// (GPTQ, in the form that needs no inverse).
namespace sluice::npu {

// Sums of products of a layer's inputs, in diagonal blocks: time and memory grow only as K does.
class InputMoments {
 public:
  // Rows of `width` inputs each.
  void add(std::span<const float> rows, int64_t width);

  int64_t width() const { return std::ssize(sums_); }

 private:
  friend class ErrorFeedback;
  std::vector<Range> blocks() const;

  int64_t count_ = 0;
  std::vector<double> sums_;
  std::vector<std::vector<float>> products_;  // By block: the upper triangle of a square.
};

class ErrorFeedback {
 public:
  // For inputs that become (x - center) / factor, where those are not empty.
  ErrorFeedback(const InputMoments& moments, std::span<const float> centers,
                std::span<const float> factors);

  // By input: its mean square.
  const std::vector<float>& importance() const { return importance_; }

  // Replaces some rows of weights by their levels. There is a scale and a zero point for each.
  void round(std::span<float> weights, std::span<const float> scales,
             std::span<const float> zero_points, float lowest, float highest) const;

 private:
  struct Block {
    Ints order;                // Of its inputs, the most important first.
    std::vector<float> spill;  // [i, j > i]: how much of weight i's error weight j takes.
  };

  std::vector<Block> blocks_;
  std::vector<float> importance_;
};

}  // namespace sluice::npu
