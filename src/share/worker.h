#pragma once

#include <semaphore.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "share/clock.h"

namespace sluice::share {

// A thread of Sluice's inside someone else's process. It takes none of the host's signals.
class Worker {
 public:
  Worker() { sem_init(&wakeups_, 0, 0); }
  ~Worker() { stop(); }

  // Calls `step` again and again, sleeping for as long as it returns. It must not throw.
  void start(const char* name, std::function<Nanos()> step);
  // A sleep under this long would overshoot by as much again, so the thread spins instead.
  static constexpr Nanos kShortestSleep = 60us;
  // Cuts the sleep short. Safe in a signal handler.
  void wake() { sem_post(&wakeups_); }
  // Waits for the current step, unless called from it.
  void stop();

 private:
  void sleep(Nanos span);

  sem_t wakeups_{};
  std::atomic<bool> stopping_ = false;
  std::mutex starting_;
  std::thread thread_;
};

}  // namespace sluice::share
