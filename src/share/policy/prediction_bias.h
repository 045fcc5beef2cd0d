#pragma once

#include "share/timing.h"

namespace sluice::share {

// How much sooner than predicted a client's work ends when nothing is in its way. A timed duration
// includes its launch, and that excess would hide as much of a delay.
class PredictionBias {
 public:
  void observe(Nanos predicted, Nanos actual) {
    const double kept = 1 / (1 + seconds(actual) / seconds(timing::kBiasMemory));
    predicted_ = scaled(predicted_, kept) + predicted;
    actual_ = scaled(actual_, kept) + actual;
  }

  // Work that is late even then may be slowed in ways that we can't see, so that excuses nothing.
  bool overestimates() const { return actual_ < predicted_; }
  // Only if it overestimates.
  Nanos corrected(Nanos predicted) const {
    return scaled(predicted, seconds(actual_) / seconds(predicted_));
  }

 private:
  Nanos predicted_{};
  Nanos actual_{};
};

}  // namespace sluice::share
