#include "share/feedback.h"

#include <algorithm>

namespace sluice::share {
namespace {

constexpr Nanos kWindow = 40ms;  // Of busy time.
constexpr Nanos kShortestBackoff = 100ms;
constexpr Nanos kLongestBackoff = 60s;
constexpr Nanos kLongWait = 5ms;  // Longer than most hiccups of a host.
constexpr Nanos kWariness = 30s;  // A client that has had long work may well have more.
constexpr double kGpuBoundDuty = 0.7;

// The slowdown to expect from sharing the SMs: it stretches the time spent waiting for the GPU.
double exposure(const Stretch& window) {
  const bool gpu_bound = window.work > scaled(window.length, kGpuBoundDuty);
  return 0.5 * (gpu_bound ? 1 : seconds(window.tail) / seconds(window.length));
}

}  // namespace

Stretch& Stretch::operator+=(const Stretch& other) {
  length += other.length;
  work += other.work;
  tail += other.tail;
  delay += other.delay;
  return *this;
}

void Feedback::observe(const Stretch& stretch, Nanos time) {
  if (stretch.tail > kLongWait) wary_until_ = time + kWariness;
  window_ += stretch;
  const bool overspent = latitude_ != Latitude::kNone && window_.delay > scaled(kWindow, target_);
  if (window_.length < kWindow && !overspent) return;

  slowdown_ = seconds(window_.delay) / seconds(std::max(window_.length - window_.delay, 1000ns));
  waits_for_itself_ =
      window_.tail - window_.delay > scaled(window_.length - window_.tail, target_ / 4);
  if (slowdown_ > target_) {
    step_down(time);
  } else {
    step_up(time);
  }
  window_ = {};
}

void Feedback::expect(Nanos duration, Nanos time) {
  if (duration <= scaled(kWindow, target_ / 4)) return;
  latitude_ = std::min(latitude_, Latitude::kComplementary);
  wary_until_ = time + kWariness;
}

bool Feedback::may_try(Latitude latitude, Nanos time) {
  // Narrow work costs little; a long kernel can stop a client for all its length.
  constexpr double kRisk[] = {0, 0, 1, 8};
  return time >= retry_of(latitude).at &&
         slowdown_ + kRisk[static_cast<size_t>(latitude)] * exposure(window_) <= target_;
}

void Feedback::step_down(Nanos time) {
  if (latitude_ == Latitude::kNone) return;
  Retry& retry = retry_of(latitude_);
  retry = {time + retry.backoff, std::min(retry.backoff * 2, kLongestBackoff)};
  latitude_ = static_cast<Latitude>(static_cast<int>(latitude_) - 1);
}

void Feedback::step_up(Nanos time) {
  if (target_ == 0) return;
  if (latitude_ >= Latitude::kBrief) {
    Retry& retry = retry_of(latitude_);
    retry.backoff = std::max(scaled(retry.backoff, 0.7), kShortestBackoff);
    if (may_try(Latitude::kAll, time)) latitude_ = Latitude::kAll;
  } else if (may_try(Latitude::kBrief, time)) {
    // Whatever narrow work did to the client while it was GPU-bound.
    latitude_ = Latitude::kBrief;
  } else if (may_try(Latitude::kComplementary, time)) {
    latitude_ = Latitude::kComplementary;
  }
}

}  // namespace sluice::share
