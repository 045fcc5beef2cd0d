#include "share/shared_mapping.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>

#include "support/error.h"

namespace sluice::share {
namespace {

// One for each client of a process. Any beyond these go unguarded.
std::array<std::atomic<const SharedMapping*>, 1024> guarded_files;
struct sigaction earlier_bus_action;

void pass_on(int signal, siginfo_t* info, void* context) {
  const struct sigaction& earlier = earlier_bus_action;
  if (earlier.sa_flags & SA_RESETHAND) std::signal(signal, SIG_DFL);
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
  for (const SharedMapping* file : guarded_files) {
    is_mended |= file && info->si_code == BUS_ADRERR && file->mend(info->si_addr);
  }
  errno = interrupted_errno;
  if (!is_mended) pass_on(signal, info, context);
}

void catch_bus_errors() {
  struct sigaction ours{};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &ours, &earlier_bus_action);
}

void replace_entry(const SharedMapping* old, const SharedMapping* with) {
  for (auto& entry : guarded_files) {
    if (const SharedMapping* expected = old; entry.compare_exchange_strong(expected, with)) return;
  }
}

}  // namespace

SharedMapping::SharedMapping(Descriptor file, size_t size) : file_(std::move(file)), size_(size) {
  // Reserved now, since touching an unbacked page on a full disk would be a fault too.
  if (const int failure = posix_fallocate(file_.get(), 0, static_cast<off_t>(size))) {
    errno = failure;
    fail_with_errno<InputError>("can't make room in the state folder");
  }
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (memory == MAP_FAILED) fail_with_errno("can't map the shared state");
  data_ = static_cast<std::byte*>(memory);

  static std::once_flag installed;
  std::call_once(installed, catch_bus_errors);
  replace_entry(nullptr, this);
}

SharedMapping::~SharedMapping() {
  replace_entry(this, nullptr);
  munmap(data_, size_);
}

bool SharedMapping::mend(const void* fault) const {
  if (fault < data_ || fault >= data_ + size_) return false;
  // With no room left on the disk, the process goes on with a state of its own.
  return fallocate(file_.get(), 0, 0, static_cast<off_t>(size_)) == 0 ||
         mmap(data_, size_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1,
              0) != MAP_FAILED;
}

}  // namespace sluice::share
