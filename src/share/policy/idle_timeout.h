#pragma once

#include <algorithm>
#include <array>

#include "share/timing.h"

namespace sluice::share {

// How long a client stays busy after its streams drain. Waiting wastes the GPU, and letting go too
// soon delays a reply, so this picks the wait that has cost least over the client's recent pauses.
class IdleTimeout {
 public:
  void observe(Nanos pause) {
    constexpr double kMemory = 1 - 1.0 / 256;
    if (pause > timing::kShortestRest)
      mean_rest_ += scaled(std::min(pause, timing::kLongestRest) - mean_rest_, 1 - kMemory);
    // The more idle time there is, the less a job misses what a reply keeps between its tokens.
    // Waiting for a request that comes at random pays only at a cost above the whole mean.
    const Nanos letting_go = std::max(timing::kCostOfLettingGo, mean_rest_ / 2);
    for (size_t i = 0; const Nanos wait : timing::kIdleTimeouts) {
      const Nanos cost = pause <= wait ? pause : wait + letting_go;
      costs_[i] = costs_[i] * kMemory + seconds(cost);
      ++i;
    }
    duration_ = timing::kIdleTimeouts[std::ranges::min_element(costs_) - costs_.begin()];
  }

  Nanos duration() const { return duration_; }

 private:
  std::array<double, timing::kIdleTimeouts.size()> costs_{};
  Nanos mean_rest_{};
  Nanos duration_ = timing::kIdleTimeouts[2];
};

}  // namespace sluice::share
