#pragma once

#include <algorithm>
#include <utility>

#include "share/timing.h"

namespace sluice::share {

// Whether a client that is alone still samples every operation. It has nobody to schedule, and
// samples only to learn durations for when company comes, so it stops once they are all familiar.
class ProfileSampler {
 public:
  // Takes an operation that the client has sampled.
  void observe(bool is_familiar, Nanos time) {
    const Nanos earned = time - std::exchange(last_sample_, time);
    allowance_ =
        std::clamp(allowance_ + earned - timing::kPriceOfASample, 0ns, timing::kSampleAllowance);
    if (!is_familiar || time - last_run_ > timing::kLongestCalm) {
      last_run_ = time;
      // A program whose shapes never repeat must not pay for that for ever.
      samples_left_ = std::min(kSamplesInARun, allowance_ / timing::kPriceOfASample);
    }
    if (samples_left_ > 0) --samples_left_;
  }

  bool is_satisfied() const { return samples_left_ == 0; }

 private:
  static constexpr int64_t kSamplesInARun = 4096;

  int64_t samples_left_ = kSamplesInARun;
  Nanos allowance_ = timing::kSampleAllowance;
  Nanos last_sample_{};
  Nanos last_run_{};
};

}  // namespace sluice::share
