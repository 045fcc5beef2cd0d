#pragma once

#include <algorithm>
#include <array>

#include "share/clock.h"

namespace sluice::share {

// How long a client can wait for lower ones to yield, learned from the length of its bursts of
// work. Gates and slices cost a job throughput, and a 50 ms reply needs fewer than a 1 ms one.
class Patience {
 public:
  explicit Patience(double target_slowdown) : share_of_a_burst_(target_slowdown / 4) {}

  void observe(Nanos burst) {
    bursts_[count_++ % bursts_.size()] = burst;
    auto sorted = bursts_;
    std::sort(sorted.begin(), sorted.end());
    const Nanos affordable = scaled(sorted[sorted.size() / 2], share_of_a_burst_);
    duration_ = 0ns;
    for (const Nanos step : kSteps) duration_ = step <= affordable ? step : duration_;
  }

  // Zero for none to spare.
  Nanos duration() const { return duration_; }

  // Few, since a job plans its slices anew for each.
  static constexpr std::array<Nanos, 2> kSteps{250us, 500us};

 private:
  double share_of_a_burst_;
  std::array<Nanos, 5> bursts_{};
  size_t count_ = 0;
  Nanos duration_{};
};

}  // namespace sluice::share
