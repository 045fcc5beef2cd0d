#include "share/hooks/signals.h"

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>

#include "share/runtime/symbols.h"

namespace sluice::share {
namespace {

// What the program has set, where our handler stands in for it. The kernel keeps the mask.
struct Disposition {
  std::atomic<void*> handler = nullptr;
  std::atomic<int> flags = 0;
};

Disposition dispositions[NSIG];
Process* watched = nullptr;
Timer* drainer = nullptr;
std::atomic<pid_t> watched_pid = 0;  // A child of vfork shares our memory, but not our handlers.
std::atomic<bool> drains = false;
std::atomic<int> fatal_signal = 0;
std::atomic<bool> is_awaited = false, is_drained = false;

int real_sigaction(int signal, const struct sigaction* action, struct sigaction* earlier) {
  static std::atomic<decltype(&real_sigaction)> next = nullptr;
  if (!next)
    next = reinterpret_cast<decltype(&real_sigaction)>(real_dlsym()(RTLD_NEXT, "sigaction"));
  return next.load()(signal, action, earlier);
}

bool is_among(int signal, auto... signals) { return ((signal == signals) || ...); }
bool asks_to_end(int signal) { return is_among(signal, SIGINT, SIGTERM, SIGHUP, SIGQUIT); }
bool is_fault(int signal) {
  return is_among(signal, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS);
}
bool ends_by_default(int signal) {
  return !is_among(signal, SIGKILL, SIGSTOP, SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGTSTP, SIGTTIN,
                   SIGTTOU);
}

void on_signal(int signal, siginfo_t* info, void* context);

// Sets the program's action, with our handler in front where that is needed.
int install(int signal, struct sigaction action) {
  const bool is_default = action.sa_handler == SIG_DFL, is_ignored = action.sa_handler == SIG_IGN;
  const bool may_end =
      drains && ends_by_default(signal) && (is_default || (action.sa_flags & SA_RESETHAND));
  const bool may_be_held_up = asks_to_end(signal) && !is_default;
  if (signal == SIGBUS || (!is_ignored && (may_end || may_be_held_up))) {
    dispositions[signal].flags = action.sa_flags;
    dispositions[signal].handler = reinterpret_cast<void*>(action.sa_handler);
    action.sa_sigaction = on_signal;
    action.sa_flags =
        (action.sa_flags & ~SA_RESETHAND) | SA_SIGINFO | (is_default ? SA_RESTART | SA_ONSTACK : 0);
  }
  return real_sigaction(signal, &action, nullptr);
}

int read_action(int signal, struct sigaction& action) {
  if (real_sigaction(signal, nullptr, &action) != 0) return -1;
  if (action.sa_sigaction == on_signal) {
    action.sa_handler = reinterpret_cast<sighandler_t>(dispositions[signal].handler.load());
    action.sa_flags = dispositions[signal].flags;
  }
  return 0;
}

void restore_default(int signal) {
  const struct sigaction action{};
  real_sigaction(signal, &action, nullptr);
}

// The interrupted thread may hold the driver's locks, so it goes on while another does the work.
// But one that caused the signal itself, by a fault or by `raise`, must not.
void drain_and_die(int signal, const siginfo_t& info) {
  if (drains && watched_pid == getpid()) {
    const bool is_own = info.si_code > 0
                            ? is_fault(signal)
                            : is_among(info.si_code, SI_USER, SI_TKILL) && info.si_pid == getpid();
    if (is_own) is_awaited = true;
    fatal_signal = signal;
    drainer->wake();
    if (!is_own) return;
    Clock& clock = system_clock();
    for (const Nanos end = clock.now() + timing::kLongestDrain; !is_drained && clock.now() < end;) {
      clock.sleep(timing::kRetryPause);
    }
  }
  restore_default(signal);
  raise(signal);
}

void on_signal(int signal, siginfo_t* info, void* context) {
  const int interrupted_errno = errno;
  const bool is_mended =
      signal == SIGBUS && info->si_code == BUS_ADRERR && Mapping::blank(info->si_addr);
  void* const function = dispositions[signal].handler;
  const auto handler = reinterpret_cast<sighandler_t>(function);
  const int flags = dispositions[signal].flags;
  const bool is_ignored = is_mended || (handler == SIG_IGN && info->si_code <= 0);
  const bool is_handled = !is_ignored && handler != SIG_DFL && handler != SIG_IGN;
  if (!is_ignored && !is_handled) drain_and_die(signal, *info);
  if (is_handled && asks_to_end(signal) && !fatal_signal) {
    const Nanos until = system_clock().now() + timing::kTimeToReact;
    watched->environment.open_until = until;
    if (is_among(signal, SIGINT, SIGTERM)) watched->environment.interrupted_until = until;
  }
  if (is_handled && (flags & SA_RESETHAND)) install(signal, {});
  errno = interrupted_errno;

  if (!is_handled) return;
  if (!(flags & SA_SIGINFO)) return handler(signal);
  reinterpret_cast<decltype(&on_signal)>(function)(signal, info, context);
}

Nanos drain_for_signal() {
  if (fatal_signal) {
    watched->environment.is_dying = true;
    drain_if_under_mps();
    is_drained = true;
    if (is_awaited) system_clock().sleep(timing::kSignalDelivery);
    die_of_pending_signal();
  }
  return 1h;
}

sighandler_t set_handler(int signal, sighandler_t handler, int flags) {
  struct sigaction action{}, earlier{};
  action.sa_handler = handler;
  action.sa_flags = flags;
  return sigaction(signal, &action, &earlier) == 0 ? earlier.sa_handler : SIG_ERR;
}

}  // namespace

void watch_signals(Process& process, bool under_mps) {
  const bool starts_draining = under_mps && !drains;
  if (watched && !starts_draining) return;
  if (!watched) watched = &process;
  if (starts_draining)
    drainer = system_clock().repeat("sluice-signals", drain_for_signal).release();
  drains = under_mps;
  watched_pid = getpid();
  for (int signal = 1; signal < NSIG; ++signal) {
    // Setting an action that ignores a signal would also discard a pending one.
    if (struct sigaction action{}; ends_by_default(signal) && read_action(signal, action) == 0 &&
                                   (action.sa_handler != SIG_IGN || signal == SIGBUS)) {
      install(signal, action);
    }
  }
}

void drain_if_under_mps() {
  if (!drains || watched_pid != getpid()) return;
  Clock& clock = system_clock();
  const Nanos deadline = clock.now() + timing::kLongestDrain;
  watched->environment.open_until = deadline;
  for (Client* client : watched->clients()) {
    while (client->poller.backlog().operations > 0 && clock.now() < deadline)
      clock.sleep(timing::kRetryPause);
  }
}

void die_of_pending_signal() {
  const int signal = fatal_signal;
  if (!signal) return;
  restore_default(signal);
  kill(getpid(), signal);
  // Still here, as the first process of a container is: the signal was to be ignored.
  system_clock().sleep(timing::kSignalDelivery);
  fatal_signal = 0;
  is_awaited = is_drained = watched->environment.is_dying = false;
  watched->environment.open_until = 0ns;
  install(signal, {});
}

}  // namespace sluice::share

#pragma GCC visibility push(default)
extern "C" {

int sigaction(int signal, const struct sigaction* action, struct sigaction* earlier) noexcept {
  using namespace sluice::share;
  struct sigaction before{};
  if (read_action(signal, before) != 0) return -1;
  const bool is_watched = watched_pid != 0 && watched_pid == getpid();
  if (action && (is_watched ? install(signal, *action) : real_sigaction(signal, action, nullptr)))
    return -1;
  if (earlier) *earlier = before;
  return 0;
}

// The C library's own versions of these don't go through the symbol above.
sighandler_t signal(int signal, sighandler_t handler) noexcept {
  return sluice::share::set_handler(signal, handler, SA_RESTART);
}

sighandler_t __sysv_signal(int signal, sighandler_t handler) noexcept {
  return sluice::share::set_handler(signal, handler, static_cast<int>(SA_RESETHAND | SA_NODEFER));
}

// It skips the exit handlers. Python's workers end this way.
void _exit(int status) {
  sluice::share::drain_if_under_mps();
  _Exit(status);
}
}
#pragma GCC visibility pop
