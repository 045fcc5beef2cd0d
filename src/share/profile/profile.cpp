#include "share/profile/profile.h"

#include <algorithm>
#include <bit>

namespace sluice::share {

Bound bound_of(const Cost& cost) {
  // Data-centre GPUs do 20 (fp32) to 250 (tensor cores) operations in the time of one byte.
  constexpr double kRidge = 60;
  if (cost.bytes <= 0) return Bound::kUnknown;
  return cost.flops > kRidge * cost.bytes ? Bound::kCompute : Bound::kMemory;
}

bool Profile::wants_timing() {
  constexpr uint64_t kPeriod = 127;
  const uint64_t earlier = uses_++;
  if (earlier >= kPeriod) return earlier % kPeriod == 0;
  // The first timings are often from a crowded start, and soon want correcting.
  if (earlier > 0)
    return earlier <= kFirstTimings || (earlier >= 8 && std::has_single_bit(earlier));
  // The first use may load a library's kernel, and there may be no second. But a kernel that could
  // be cut may come next in a graph, where nothing is timed.
  return kind == Kind::kKernel && has_many_waves;
}

void Profile::learn(Nanos timing) {
  recent_[timings_++ % recent_.size()] = std::max(timing, 1ns);
  const auto count = std::min<uint64_t>(timings_, recent_.size());
  demand.duration = *std::min_element(recent_.begin(), recent_.begin() + count);
}

void Profile::unlearn() {
  uses_ = timings_ = 0;
  demand.duration = 0ns;
}

}  // namespace sluice::share
