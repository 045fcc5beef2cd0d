#pragma once

#include <algorithm>
#include <optional>

#include "share/policy/admission.h"

namespace sluice::share {

// Decides where along a chain of operations the gates go. Each gate costs the job a few
// microseconds, so they are spaced by predicted time.
class GateSpacer {
 public:
  // Takes the next operation, and gives the class of the gate that it needs in front, if any.
  std::optional<WorkClass> advance(WorkClass work, Nanos duration, Nanos interval) {
    if (duration <= 0ns) duration = timing::kBriefLimit;
    since_gate_ += duration;
    if (since_gate_ > interval) overshoot_ += duration;
    narrow_run_ = work < kBrief && work == last_ ? narrow_run_ + 1 : 0;
    last_ = work;
    if (gate_ && covers(*gate_, work) && overshoot_ <= timing::kTrailingWork) return std::nullopt;

    // A narrow gate amid other work would need a second gate at once.
    gate_ = narrow_run_ >= kLeastNarrowRun ? work : std::max(work, kBrief);
    since_gate_ = duration;
    overshoot_ = 0ns;
    return gate_;
  }

  // For when all that went before has finished, and the last gate with it.
  void restart() { gate_.reset(); }

 private:
  static constexpr int64_t kLeastNarrowRun = 4;

  std::optional<WorkClass> gate_;
  Nanos since_gate_{};
  Nanos overshoot_{};
  WorkClass last_ = kLong;
  int64_t narrow_run_ = 0;  // Operations in a row that had the same narrow class as the one before.
};

}  // namespace sluice::share
