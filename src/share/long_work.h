#pragma once

#include "share/clock.h"

namespace sluice::share {

// Whether a job's long kernels are worth confining, from the part of its time that they take. It is
// all of them or none, since any that are left set a server's tail.
class LongWork {
 public:
  void observe(Nanos duration, bool is_long) {
    all_ += duration;
    if (is_long) long_ += duration;
    if (all_ < kWindow) return;

    const double share = seconds(long_) / seconds(all_);
    const double margin = is_worth_confining_ ? kHysteresis : 1;
    is_worth_confining_ = share >= kLeastShare / margin && share <= kMostShare * margin;
    all_ = long_ = 0ns;
  }

  bool is_worth_confining() const { return is_worth_confining_; }

 private:
  static constexpr Nanos kWindow = 250ms;
  static constexpr double kLeastShare = 0.02;  // Less hardly shows in a 99th percentile.
  static constexpr double kMostShare = 0.12;   // Confined, they may take twice as long.
  static constexpr double kHysteresis = 1.25;

  Nanos all_{};
  Nanos long_{};
  bool is_worth_confining_ = false;
};

}  // namespace sluice::share
