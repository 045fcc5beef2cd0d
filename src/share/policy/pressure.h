#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace sluice::share {

// What a client that is slowed too much asks of those below it, once none runs beside it any more.
// Each step includes those before it, and costs a job more.
enum class Pressure : uint8_t { kNone, kShortSlices, kPartition, kThreeQuarters, kHalf, kQuarter };

// The part of the time that a lower client may run.
inline double duty_under(Pressure pressure) {
  const int steps = static_cast<int>(std::min(pressure, Pressure::kQuarter)) -
                    static_cast<int>(Pressure::kPartition);
  return 1 - 0.25 * std::max(steps, 0);
}

// Finds the least pressure that holds a client's slowdown to its target.
class PressureControl {
 public:
  PressureControl(double target, Pressure most) : target_(target), most_(most) {}

  // Takes the slowdown over one window of the feedback.
  void observe(double slowdown) {
    constexpr int kWindows = 8;  // One alone is too noisy, and a job takes a while to comply.
    sum_ += slowdown;
    if (++windows_ < kWindows) return;
    const double mean = sum_ / kWindows;
    sum_ = windows_ = 0;
    if (std::exchange(is_calibrating_, false)) return;
    is_out_of_reach_ = mean > target_ && pressure_ == most_;
    const int step = mean > target_ ? 1 : mean < target_ / 2 ? -1 : 0;
    pressure_ = static_cast<Pressure>(
        std::clamp(static_cast<int>(pressure_) + step, 0, static_cast<int>(most_)));
  }
  // For when there is nobody to press.
  void relax() { *this = {target_, most_}; }

  Pressure pressure() const { return is_calibrating_ ? most_ : pressure_; }
  bool is_out_of_reach() const { return is_out_of_reach_; }

 private:
  double target_;
  Pressure most_;
  // A client that has only known a job at full power has only known the lower clock. So if it may
  // limit the job's time, it first does, and learns its durations meanwhile.
  bool is_calibrating_ = duty_under(most_) < 1;
  Pressure pressure_ = Pressure::kNone;
  bool is_out_of_reach_ = false;
  double sum_ = 0;
  int windows_ = 0;
};

}  // namespace sluice::share
