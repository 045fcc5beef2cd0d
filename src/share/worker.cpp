#include "share/worker.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <csignal>

namespace sluice::share {
namespace {

// A new thread inherits its maker's mask.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

void Worker::start(const char* name, std::function<Nanos()> step) {
  const SignalsBlocked blocked;
  const std::lock_guard starting(starting_);
  thread_ = std::thread([this, name, step = std::move(step)] {
    pthread_setname_np(pthread_self(), name);
    prctl(PR_SET_TIMERSLACK, 1000);  // The default, 50 us, is longer than some of our sleeps.
    // The first step may call `stop`, which needs `thread_` to be assigned.
    {
      const std::lock_guard started(starting_);
    }
    while (!stopping_) sleep(step());
  });
}

void Worker::stop() {
  if (stopping_.exchange(true) || !thread_.joinable()) return;
  wake();
  if (thread_.get_id() == std::this_thread::get_id()) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void Worker::sleep(Nanos span) {
  const Nanos until = now() + span;
  if (span < kShortestSleep) {
    while (now() < until) std::this_thread::yield();
    return;
  }
  const timespec deadline{until / 1s, (until % 1s).count()};
  sem_clockwait(&wakeups_, CLOCK_MONOTONIC, &deadline);
}

}  // namespace sluice::share
