#pragma once

#include <algorithm>
#include <vector>

#include "cmdq/format/operand.h"

namespace sluice::cmdq {

// Amounts spread evenly over intervals of time, and summed in equal windows.
class Histogram {
 public:
  Histogram(int64_t cycles, int64_t most_windows)
      : window_(std::max<int64_t>(1, ceil_div(cycles, most_windows))),
        sums_(ceil_div(cycles, window_)) {}

  void add(int64_t start, int64_t end, double amount) {
    for (int64_t i = start / window_; i * window_ < end && start < end; ++i) {
      const int64_t overlap = std::min(end, (i + 1) * window_) - std::max(start, i * window_);
      sums_[i] += amount * overlap / (end - start);
    }
  }

  int64_t window() const { return window_; }
  const std::vector<double>& sums() const { return sums_; }

 private:
  int64_t window_;
  std::vector<double> sums_;
};

}  // namespace sluice::cmdq
