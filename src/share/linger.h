#pragma once

#include <array>

#include "share/clock.h"

namespace sluice::share {

// How long a client stays busy after its streams drain, learned from the pauses that it makes.
// Lingering wastes the GPU; letting go just before the next launch puts a job's kernel in the
// middle of a reply. This picks the wait that costs least over recent pauses.
class Linger {
 public:
  void observe(Nanos pause);
  Nanos duration() const { return duration_; }

 private:
  static constexpr std::array<Nanos, 8> kChoices{30us,  50us,  80us,  130us,
                                                 200us, 320us, 500us, 800us};

  std::array<double, kChoices.size()> costs_{};
  Nanos duration_ = kChoices[2];
};

}  // namespace sluice::share
