#include "share/engine/ending.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "share/engine/process.h"

namespace sluice::share {
namespace {

constexpr int kGuardedSignals[] = {SIGINT, SIGTERM};
constexpr Nanos kLongestDrain = 30s;
// A program that handles the signal itself may be waiting behind a gate, and can't get to it.
constexpr Nanos kTimeToReact = 2s;

std::atomic<pid_t> guarded_pid = 0;
std::atomic<bool> drains = false;
std::atomic<int> fatal_signal = 0;
std::atomic<bool> interrupted = false;
struct sigaction earlier_actions[SIGTERM + 1];
Worker* undertaker = nullptr;

std::vector<Client*> open_gates_until(Nanos time) {
  std::vector<Client*> clients;
  attempt([&](Process& process) { clients = process.clients(); });
  for (Client* client : clients) client->seat().open_until(time);
  return clients;
}

// The interrupted thread may hold the driver's locks, so another thread does the work.
void on_signal(int signal, siginfo_t* info, void* context) {
  const struct sigaction& earlier = earlier_actions[signal];
  if (earlier.sa_handler == SIG_DFL) {
    fatal_signal = signal;
  } else {
    interrupted = true;
  }
  undertaker->wake();
  if (earlier.sa_handler == SIG_DFL) return;
  if (earlier.sa_flags & SA_SIGINFO) return earlier.sa_sigaction(signal, info, context);
  earlier.sa_handler(signal);
}

Nanos attend_to_signals() {
  if (interrupted.exchange(false)) open_gates_until(now() + kTimeToReact);
  if (fatal_signal) {
    drain_if_under_mps();
    die_of_pending_signal();
  }
  return 1h;
}

void chain_handler(int signal) {
  struct sigaction& earlier = earlier_actions[signal];
  sigaction(signal, nullptr, &earlier);
  if (earlier.sa_handler == SIG_IGN) return;
  struct sigaction ours = earlier;
  ours.sa_sigaction = on_signal;
  ours.sa_flags |= SA_SIGINFO | (earlier.sa_handler == SIG_DFL ? SA_RESTART : 0);
  sigaction(signal, &ours, nullptr);
}

struct sigaction action_of(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action;
}

}  // namespace

void guard_the_end(bool under_mps) {
  guarded_pid = getpid();
  if (!under_mps || drains.exchange(true)) return;
  undertaker = new Worker;
  undertaker->start("sluice-signals", attend_to_signals);
  for (const int signal : kGuardedSignals) chain_handler(signal);
}

void stop_guarding_the_end() {
  if (!drains.exchange(false)) return;
  for (const int signal : kGuardedSignals) {
    if (action_of(signal).sa_sigaction == on_signal) {
      sigaction(signal, &earlier_actions[signal], nullptr);
    }
  }
}

bool is_guarded_process() { return guarded_pid == getpid(); }

void drain_if_under_mps() {
  if (!drains || !is_guarded_process()) return;
  const Nanos deadline = now() + kLongestDrain;
  for (Client* client : open_gates_until(deadline)) {
    while (client->has_pending_work() && now() < deadline) std::this_thread::sleep_for(1ms);
  }
}

void drain_before_signal(int signal) {
  if (drains && (signal == SIGINT || signal == SIGTERM) &&
      action_of(signal).sa_handler == SIG_DFL) {
    drain_if_under_mps();
  }
}

void wait_if_dying() {
  while (fatal_signal.load(std::memory_order_relaxed)) std::this_thread::sleep_for(10ms);
}

void die_of_pending_signal() {
  const int signal = fatal_signal;
  if (!signal) return;
  std::signal(signal, SIG_DFL);
  syscall(SYS_kill, getpid(), signal);
  // Still here, as the first process of a container is: the signal was to be ignored.
  std::this_thread::sleep_for(100ms);
  fatal_signal = 0;
  open_gates_until(0ns);
}

}  // namespace sluice::share
