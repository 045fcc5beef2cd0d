#pragma once

#include <chrono>
#include <functional>
#include <memory>

namespace sluice::share {

using namespace std::chrono_literals;

// A span of time, or a time on the monotonic clock, which all processes of a machine share.
using Nanos = std::chrono::nanoseconds;

inline double seconds(Nanos span) { return std::chrono::duration<double>(span).count(); }

inline Nanos scaled(Nanos span, double factor) {
  return Nanos(static_cast<int64_t>(static_cast<double>(span.count()) * factor));
}

// A step that runs again and again in the background, until it is stopped or this is destroyed.
class Timer {
 public:
  virtual ~Timer() = default;
  // Brings the next step forward. Safe in a signal handler.
  virtual void wake() = 0;
  // Waits for the current step, unless called from it.
  virtual void stop() = 0;
};

// The scheduler takes all its time from here, so that tests can run it on virtual time.
class Clock {
 public:
  static constexpr Nanos kNever = Nanos::max();  // From a step: it was the last.

  virtual ~Clock() = default;
  virtual Nanos now() const = 0;
  // Zero only yields.
  virtual void sleep(Nanos span) = 0;
  // `step` gives the time until its next run, and must not throw.
  virtual std::unique_ptr<Timer> repeat(const char* name, std::function<Nanos()> step) = 0;
};

// Each of its timers is a thread, which takes none of the host program's signals.
Clock& system_clock();

}  // namespace sluice::share
