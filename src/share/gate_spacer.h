#pragma once

#include <optional>

#include "share/policy.h"

namespace sluice::share {

// Decides where along a chain of operations the gates go. Each gate costs the job a few
// microseconds, so they are spaced by predicted time.
class GateSpacer {
 public:
  // Takes the next operation, and says whether it needs a gate of its class in front.
  bool advance(WorkClass work, Nanos duration, Nanos interval) {
    if (duration <= 0ns) duration = kBriefLimit;
    since_gate_ += duration;
    // A few tiny operations may trail a full interval: a gate would cost more than they do.
    if (since_gate_ > interval) overshoot_ += duration;
    if (gate_ && covers(*gate_, work) && overshoot_ <= kTrailingSlack) return false;

    gate_ = work;
    since_gate_ = duration;
    overshoot_ = 0ns;
    return true;
  }

 private:
  static constexpr Nanos kTrailingSlack = 15us;

  std::optional<WorkClass> gate_;
  Nanos since_gate_{};
  Nanos overshoot_{};
};

}  // namespace sluice::share
