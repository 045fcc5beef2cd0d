#pragma once

#include <array>

#include "share/policy/admission.h"
#include "share/policy/pressure.h"

namespace sluice::share {

// A client's time from a launch on an empty queue until the queue is empty again.
struct Stretch {
  Nanos length;
  Nanos work;   // The predicted GPU time of its operations.
  Nanos tail;   // From its last launch to its end: all that a launch-bound client waits for.
  Nanos delay;  // How much later it ended than predicted.
};

// Steers a client's overlap level toward a target slowdown. A wrong step up shows in tail latency,
// so it steps up only on evidence that it is safe, and waits longer after each one that it takes
// back.
class Feedback {
 public:
  explicit Feedback(double target, Pressure most = Pressure::kNone)
      : target_(target), control_(target, most) {}

  void observe(const Stretch& stretch, Nanos time);
  // One long operation shows at once that the client is no longer launch-bound.
  void expect(Nanos duration, Nanos time);
  // For when there is nothing to measure, as when the queue never empties.
  void close() { level_ = OverlapLevel::kNone; }

  PressureControl& control() { return control_; }
  OverlapLevel level() const { return level_; }
  double slowdown() const { return slowdown_; }
  // False while the client's own work explains so little of its waiting that all of it may count
  // as delay.
  bool needs_predictions(Nanos time) const { return waits_for_itself_ || time < wary_until_; }

 private:
  // When a level that was taken back may be tried again.
  struct Retry {
    Nanos at{};
    Nanos backoff = timing::kShortestBackoff;
  };

  Retry& retry_of(OverlapLevel level) { return retries_[static_cast<size_t>(level)]; }
  bool may_try(OverlapLevel level, Nanos time);
  void step_down(Nanos time);
  void step_up(Nanos time);

  double target_;
  PressureControl control_;
  OverlapLevel level_ = OverlapLevel::kNone;
  double slowdown_ = 0;
  bool waits_for_itself_ = true;
  Nanos wary_until_{};
  Stretch window_{};
  std::array<Retry, static_cast<size_t>(OverlapLevel::kAll) + 1> retries_;
};

}  // namespace sluice::share
