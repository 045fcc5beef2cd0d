#pragma once

#include <algorithm>
#include <utility>

#include "share/clock.h"

namespace sluice::share {

// Whether a client that is alone still looks at every operation. It has nobody to schedule, and
// looks only to learn durations for when company comes, so it stops once they are all familiar.
class Curiosity {
 public:
  // Takes an operation that the client has looked at.
  void observe(bool is_familiar, Nanos time) {
    const Nanos earned = time - std::exchange(last_look_, time);
    allowance_ = std::clamp(allowance_ + earned - kPriceOfALook, 0ns, kFullAllowance);
    // Single looks may always fall on the same point of a step, so a run of them comes now and
    // then.
    if (!is_familiar || time - last_run_ > kLongestCalm) {
      last_run_ = time;
      // A program whose shapes never repeat must not pay for that for ever.
      looks_left_ = std::min(kLooksInARun, allowance_ / kPriceOfALook);
    }
    if (looks_left_ > 0) --looks_left_;
  }

  bool is_satisfied() const { return looks_left_ == 0; }

 private:
  static constexpr int64_t kLooksInARun = 4096;
  static constexpr Nanos kLongestCalm = 2s;
  static constexpr Nanos kPriceOfALook = 300us;  // Of running time. A look takes a hundredth.
  static constexpr Nanos kFullAllowance = 30s;

  int64_t looks_left_ = kLooksInARun;
  Nanos allowance_ = kFullAllowance;
  Nanos last_look_{};
  Nanos last_run_{};
};

}  // namespace sluice::share
