#include "share/linger.h"

#include <algorithm>

namespace sluice::share {

void Linger::observe(Nanos pause) {
  constexpr Nanos kCostOfLettingGo = 700us;
  constexpr double kMemory = 1 - 1.0 / 256;

  for (size_t i = 0; i < kChoices.size(); ++i) {
    const Nanos cost = pause <= kChoices[i] ? pause : kChoices[i] + kCostOfLettingGo;
    costs_[i] = costs_[i] * kMemory + seconds(cost);
  }
  duration_ = kChoices[std::min_element(costs_.begin(), costs_.end()) - costs_.begin()];
}

}  // namespace sluice::share
