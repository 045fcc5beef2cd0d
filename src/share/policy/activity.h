#pragma once

#include <algorithm>
#include <cstddef>

#include "share/policy/feedback.h"
#include "share/policy/idle_timeout.h"
#include "share/policy/prediction_bias.h"
#include "share/policy/preemption_budget.h"

namespace sluice::share {

// Whether a client is busy, and how its work is coming along. It is told the time and takes no
// lock.
class Activity {
 public:
  explicit Activity(double target_slowdown, Pressure most = Pressure::kNone)
      : feedback_(target_slowdown, most), budget_(target_slowdown) {}

  // An operation is about to be issued. True if that makes the client busy.
  bool begin(Nanos time);
  // Whether the burst that has just begun shows how long work takes with nothing in its way.
  void set_reference(bool is_reference) { is_reference_ = is_reference; }
  // It has been issued. An unknown duration is zero.
  void issue(Nanos time, Nanos predicted);
  // Operations that have no record were issued until then.
  void coast(Nanos time);
  // More may be issued without a word, so this stretch says nothing of a slowdown.
  void lose_count() { is_counted_ = false; }
  // `count` operations of that predicted total have finished, at `finished` or later.
  void retire(size_t count, Nanos predicted, Nanos finished, Nanos time);
  // True if the client has just become idle.
  bool expire(Nanos time);

  bool busy() const { return busy_; }
  size_t pending() const { return pending_; }
  Nanos in_flight() const { return in_flight_; }
  Nanos last_issue() const { return last_issue_; }
  Nanos expected_drain() const { return expected_drain_; }
  Nanos idle_at() const { return drained_ + idle_timeout_.duration(); }
  Nanos stretch_start() const { return stretch_start_; }
  // When the next sign of progress should have come.
  Nanos due() const { return std::max(expected_drain_, last_progress_); }
  bool backlogged(Nanos time) const;
  Nanos busy_total(Nanos time) const;
  const Feedback& feedback() const { return feedback_; }
  PressureControl& control() { return feedback_.control(); }
  Nanos preemption_budget() const { return budget_.duration(); }

 private:
  void end_stretch(Nanos finished, Nanos time);
  Nanos delay_of_stretch(Nanos finished);

  IdleTimeout idle_timeout_;
  Feedback feedback_;
  PreemptionBudget budget_;
  PredictionBias bias_;
  bool busy_ = false;
  bool is_counted_ = true;
  bool is_reference_ = false;
  size_t pending_ = 0;
  Nanos in_flight_{};
  Nanos busy_before_stretch_{};
  Nanos burst_start_{};
  Nanos stretch_start_{};
  Nanos stretch_work_{};
  Nanos last_issue_{};
  Nanos last_progress_{};
  Nanos expected_drain_{};
  Nanos predicted_drain_{};  // The same from the launches alone, with no word of progress.
  Nanos last_backlog_{};
  Nanos drained_{};
};

}  // namespace sluice::share
