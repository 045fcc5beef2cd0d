#include "share/policy/feedback.h"

#include <algorithm>

namespace sluice::share {
namespace {

constexpr double kGpuBoundDuty = 0.7;

// The slowdown to expect from sharing the SMs: it stretches the time spent waiting for the GPU.
double exposure(const Stretch& window) {
  const bool gpu_bound = window.work > scaled(window.length, kGpuBoundDuty);
  return 0.5 * (gpu_bound ? 1 : seconds(window.tail) / seconds(window.length));
}

}  // namespace

void Feedback::observe(const Stretch& stretch, Nanos time) {
  if (stretch.tail > timing::kLongWait) wary_until_ = time + timing::kWariness;
  window_ = {window_.length + stretch.length, window_.work + stretch.work,
             window_.tail + stretch.tail, window_.delay + stretch.delay};
  const bool overspent =
      level_ != OverlapLevel::kNone && window_.delay > scaled(timing::kFeedbackWindow, target_);
  if (window_.length < timing::kFeedbackWindow && !overspent) return;

  slowdown_ = seconds(std::max(window_.delay, 0ns)) /
              seconds(std::max(window_.length - window_.delay, Nanos(1)));
  waits_for_itself_ =
      window_.tail - window_.delay > scaled(window_.length - window_.tail, target_ / 4);
  const bool is_pressing = control_.pressure() > Pressure::kShortSlices;
  if (level_ == OverlapLevel::kNone || slowdown_ <= target_) control_.observe(slowdown_);
  if (slowdown_ > target_) {
    step_down(time);
  } else if (!is_pressing) {
    step_up(time);
  }
  window_ = {};
}

void Feedback::expect(Nanos duration, Nanos time) {
  if (duration <= scaled(timing::kFeedbackWindow, target_ / 4)) return;
  level_ = std::min(level_, OverlapLevel::kComplementary);
  wary_until_ = time + timing::kWariness;
}

bool Feedback::may_try(OverlapLevel level, Nanos time) {
  // Narrow work costs little; a long kernel can stop a client for all its length.
  constexpr double kRisk[] = {0, 0, 1, 8};
  return time >= retry_of(level).at &&
         slowdown_ + kRisk[static_cast<size_t>(level)] * exposure(window_) <= target_;
}

void Feedback::step_down(Nanos time) {
  if (level_ == OverlapLevel::kNone) return;
  Retry& retry = retry_of(level_);
  retry = {time + retry.backoff, std::min(retry.backoff * 2, timing::kLongestBackoff)};
  level_ = static_cast<OverlapLevel>(static_cast<int>(level_) - 1);
}

void Feedback::step_up(Nanos time) {
  if (target_ == 0) return;
  if (level_ >= OverlapLevel::kBrief) {
    Retry& retry = retry_of(level_);
    retry.backoff = std::max(scaled(retry.backoff, 0.7), timing::kShortestBackoff);
    if (may_try(OverlapLevel::kAll, time)) level_ = OverlapLevel::kAll;
  } else if (may_try(OverlapLevel::kBrief, time)) {
    // Whatever narrow work did to the client while it was GPU-bound.
    level_ = OverlapLevel::kBrief;
  } else if (may_try(OverlapLevel::kComplementary, time)) {
    level_ = OverlapLevel::kComplementary;
  }
}

}  // namespace sluice::share
