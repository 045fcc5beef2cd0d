#include "share/regrowth.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>

namespace sluice::share {
namespace {

// One for each client of a process. Any beyond these go unguarded.
std::array<std::atomic<const Regrowth*>, 1024> guarded_files;
struct sigaction earlier_bus_action;

void pass_on(int signal, siginfo_t* info, void* context) {
  const struct sigaction& earlier = earlier_bus_action;
  if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
    sigaction(signal, &earlier, nullptr);
    raise(signal);
  } else if (earlier.sa_flags & SA_SIGINFO) {
    earlier.sa_sigaction(signal, info, context);
  } else {
    earlier.sa_handler(signal);
  }
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const int interrupted_errno = errno;
  bool is_mended = false;
  for (const Regrowth* file : guarded_files) {
    is_mended |= file && info->si_code == BUS_ADRERR && file->mend(info->si_addr);
  }
  errno = interrupted_errno;
  if (!is_mended) pass_on(signal, info, context);
}

void replace_entry(const Regrowth* old, const Regrowth* with) {
  for (auto& entry : guarded_files) {
    if (const Regrowth* expected = old; entry.compare_exchange_strong(expected, with)) return;
  }
}

}  // namespace

Regrowth::Regrowth(Descriptor file, std::span<std::byte> mapping)
    : file_(std::move(file)), mapping_(mapping) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction ours{};
    ours.sa_sigaction = on_bus_error;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &ours, &earlier_bus_action);
  });
  replace_entry(nullptr, this);
}

Regrowth::~Regrowth() { replace_entry(this, nullptr); }

bool Regrowth::mend(const void* fault) const {
  if (fault < mapping_.data() || fault >= mapping_.data() + mapping_.size()) return false;
  // With no room left on the disk, the process goes on with a state of its own.
  return fallocate(file_.get(), 0, 0, static_cast<off_t>(mapping_.size())) == 0 ||
         mmap(mapping_.data(), mapping_.size(), PROT_READ | PROT_WRITE,
              MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
}

}  // namespace sluice::share
