// The ways to end a process that skip its exit handlers. Python takes the first after Ctrl-C.

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "share/engine/ending.h"

#pragma GCC visibility push(default)
extern "C" {

int kill(pid_t pid, int signal) noexcept {
  if (pid == getpid() || pid == 0) sluice::share::drain_before_signal(signal);
  return static_cast<int>(syscall(SYS_kill, pid, signal));
}

int raise(int signal) noexcept {
  sluice::share::drain_before_signal(signal);
  const int failure = pthread_kill(pthread_self(), signal);
  if (failure) errno = failure;
  return failure ? -1 : 0;
}

void _exit(int status) {
  sluice::share::drain_if_under_mps();
  _Exit(status);
}
}
#pragma GCC visibility pop
