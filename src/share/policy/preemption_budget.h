#pragma once

#include <algorithm>
#include <array>

#include "share/timing.h"

namespace sluice::share {

// How long a client can wait for lower ones to yield, learned from the length of its bursts of
// work. Gates and slices cost a job throughput, and a 50 ms reply needs fewer than a 1 ms one.
class PreemptionBudget {
 public:
  explicit PreemptionBudget(double target_slowdown) : share_of_a_burst_(target_slowdown / 4) {}

  void observe(Nanos burst) {
    bursts_[count_++ % bursts_.size()] = burst;
    auto sorted = bursts_;
    std::sort(sorted.begin(), sorted.end());
    const Nanos affordable = scaled(sorted[sorted.size() / 2], share_of_a_burst_);
    duration_ = 0ns;
    for (const Nanos step : timing::kPreemptionBudgets)
      duration_ = step <= affordable ? step : duration_;
  }

  // Zero for none to spare.
  Nanos duration() const { return duration_; }

 private:
  double share_of_a_burst_;
  std::array<Nanos, 5> bursts_{};
  size_t count_ = 0;
  Nanos duration_{};
};

}  // namespace sluice::share
