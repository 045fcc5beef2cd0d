#include "share/clock.h"

#include <linux/futex.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "share/timing.h"

namespace sluice::share {
namespace {

// A new thread inherits its maker's mask.
struct SignalsBlocked {
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGBUS);  // A truncated state file raises it.
    pthread_sigmask(SIG_SETMASK, &all, &before);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }

  sigset_t before{};
};

class ThreadTimer final : public Timer {
 public:
  ThreadTimer(const char* name, std::function<Nanos()> step) {
    const SignalsBlocked blocked;
    thread_ = std::thread([this, name, step = std::move(step)] {
      running = this;
      pthread_setname_np(pthread_self(), name);
      prctl(PR_SET_TIMERSLACK, 1000);  // The default, 50 us, is longer than some of our sleeps.
      for (Nanos span; !is_stopping_ && (span = step()) != Clock::kNever;) sleep(span);
    });
  }
  ~ThreadTimer() override { stop(); }

  void wake() override {
    if (state_.exchange(kWoken) == kAsleep) syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1);
  }
  void stop() override {
    is_stopping_ = true;
    wake();
    if (running != this && !is_joined_.exchange(true)) thread_.join();
  }

 private:
  void sleep(Nanos span) {
    const Nanos until = system_clock().now() + span;
    if (span >= timing::kShortestSleep) {
      // Before glibc 2.30, a semaphore can't wait by the monotonic clock.
      const timespec timeout{span / 1s, (span % 1s).count()};
      if (state_.exchange(kAsleep) != kWoken)
        syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, kAsleep, &timeout);
      state_.exchange(kAwake);
    } else {
      while (system_clock().now() < until) std::this_thread::yield();
    }
  }

  static inline thread_local constinit const Timer* running = nullptr;
  enum State : int { kAwake, kAsleep, kWoken };
  std::atomic<State> state_ = kAwake;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<bool> is_joined_ = false;
  std::thread thread_;
};

struct SystemClock final : Clock {
  Nanos now() const override { return std::chrono::steady_clock::now().time_since_epoch(); }
  void sleep(Nanos span) override {
    span > 0ns ? std::this_thread::sleep_for(span) : std::this_thread::yield();
  }
  std::unique_ptr<Timer> repeat(const char* name, std::function<Nanos()> step) override {
    return std::make_unique<ThreadTimer>(name, std::move(step));
  }
};

}  // namespace

Clock& system_clock() {
  static Clock* const clock = new SystemClock;  // The program's threads may outlive its statics.
  return *clock;
}

}  // namespace sluice::share
