#include "share/policy/activity.h"

#include <utility>

namespace sluice::share {

bool Activity::begin(Nanos time) {
  expire(time);  // Nobody may have looked since.
  if (pending_ == 0) {
    busy_before_stretch_ = busy_total(time);
    idle_timeout_.observe(time - drained_);
    stretch_start_ = last_issue_ = last_progress_ = expected_drain_ = predicted_drain_ = time;
    stretch_work_ = 0ns;
    is_counted_ = true;
  }
  if (!busy_) burst_start_ = time;
  ++pending_;
  return !std::exchange(busy_, true);
}

void Activity::issue(Nanos time, Nanos predicted) {
  last_issue_ = time;
  expected_drain_ = std::max(expected_drain_, time) + predicted;
  predicted_drain_ = std::max(predicted_drain_, time) + predicted;
  is_reference_ &= predicted > 0ns;
  in_flight_ += predicted;
  feedback_.expect(predicted, time);
  stretch_work_ += predicted > 0ns ? predicted : timing::kBriefLimit;
}

void Activity::coast(Nanos time) {
  last_issue_ = std::max(last_issue_, time);
  expected_drain_ = std::max(expected_drain_, time);
  predicted_drain_ = std::max(predicted_drain_, time);
}

void Activity::retire(size_t count, Nanos predicted, Nanos finished, Nanos time) {
  if (time - stretch_start_ > timing::kBacklogAge) last_backlog_ = time;
  pending_ -= count;
  in_flight_ -= predicted;
  last_progress_ = time;
  expected_drain_ = std::min(expected_drain_, time + in_flight_);
  if (pending_ == 0) {
    end_stretch(std::max(finished, last_issue_), time);
  } else if (time - stretch_start_ > timing::kUnmeasurableStretch) {
    feedback_.close();
  }
}

void Activity::end_stretch(Nanos finished, Nanos time) {
  drained_ = time;
  if (!is_counted_) return;
  feedback_.observe({.length = finished - stretch_start_,
                     .work = stretch_work_,
                     .tail = finished - last_issue_,
                     .delay = delay_of_stretch(finished)},
                    time);
}

Nanos Activity::delay_of_stretch(Nanos finished) {
  const Nanos length = finished - stretch_start_;
  const Nanos predicted = predicted_drain_ + timing::kLaunchLatency - stretch_start_;
  if (is_reference_) bias_.observe(predicted, length);
  if (!bias_.overestimates())
    return std::max(finished - expected_drain_ - timing::kLaunchLatency, 0ns);
  // It may be negative, so that noise cancels. Until its last launch, the client wasn't waiting.
  return std::min(length - bias_.corrected(predicted), finished - last_issue_);
}

bool Activity::expire(Nanos time) {
  if (!busy_ || pending_ > 0 || time < idle_at()) return false;
  busy_ = false;
  budget_.observe(drained_ - burst_start_);
  return true;
}

Nanos Activity::busy_total(Nanos time) const {
  return busy_before_stretch_ + (pending_ > 0 ? time : std::min(time, idle_at())) - stretch_start_;
}

// A job that synchronises after each step stays backlogged across that moment.
bool Activity::backlogged(Nanos time) const {
  return (pending_ > 0 && time - stretch_start_ > timing::kBacklogAge) ||
         time - last_backlog_ < 2 * timing::kBacklogAge;
}

}  // namespace sluice::share
