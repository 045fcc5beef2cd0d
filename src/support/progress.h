#pragma once

#include <chrono>
#include <string>

namespace sluice {

// A line on standard error that says how far a long task has come, and is erased at its end. It
// shows only on a terminal, after a second, and where warnings do. A task within another is silent.
class Progress {
 public:
  Progress(std::string task, double total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance() { reach(done_ + 1); }
  void reach(double done);

 private:
  using Clock = std::chrono::steady_clock;

  std::string task_;
  double total_, done_ = 0;
  bool visible_, drawn_ = false;
  Clock::time_point start_ = Clock::now(), next_ = start_ + std::chrono::seconds(1);
};

}  // namespace sluice
