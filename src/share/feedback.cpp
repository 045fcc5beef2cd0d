#include "share/feedback.h"

#include <algorithm>

namespace sluice::share {
namespace {

constexpr Nanos kWindow = 40ms;  // Of busy time.
constexpr Nanos kShortestBackoff = 100ms;
constexpr Nanos kLongestBackoff = 60s;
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
  window_ += stretch;
  const bool overspent = latitude_ != Latitude::kNone && window_.delay > scaled(kWindow, target_);
  if (window_.length < kWindow && !overspent) return;

  slowdown_ = seconds(window_.delay) / seconds(std::max(window_.length - window_.delay, 1000ns));
  if (slowdown_ > target_) {
    step_down(time);
  } else {
    step_up(time);
  }
  window_ = {};
}

void Feedback::expect(Nanos duration) {
  if (duration > scaled(kWindow, target_ / 4))
    latitude_ = std::min(latitude_, Latitude::kComplementary);
}

void Feedback::step_down(Nanos time) {
  if (latitude_ == Latitude::kNone) return;
  latitude_ = static_cast<Latitude>(static_cast<int>(latitude_) - 1);
  retry_at_ = time + backoff_;
  backoff_ = std::min(backoff_ * 2, kLongestBackoff);
}

void Feedback::step_up(Nanos time) {
  if (time < retry_at_ || target_ == 0) return;
  if (latitude_ >= Latitude::kBrief) backoff_ = std::max(scaled(backoff_, 0.7), kShortestBackoff);
  if (latitude_ == Latitude::kAll) return;

  // Narrow work costs little; a long kernel can stop a client for all its length.
  constexpr double kRisk[] = {0, 1, 8};
  if (slowdown_ + kRisk[static_cast<int>(latitude_)] * exposure(window_) > target_) return;
  latitude_ = static_cast<Latitude>(static_cast<int>(latitude_) + 1);
}

}  // namespace sluice::share
