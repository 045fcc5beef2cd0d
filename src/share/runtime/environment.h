#pragma once

#include "share/profile/profile_file.h"
#include "share/profile/trace.h"
#include "share/runtime/context.h"
#include "share/settings.h"
#include "share/slicing/kernel_copies.h"

namespace sluice::share {

// What all the clients of a process have in common.
struct Environment {
  const Driver& driver;
  Clock& clock;
  SavedKernels saved_kernels;
  std::unique_ptr<Trace> trace;
  // While a stream captures, a query could break the capture, so launches bring their own markers.
  std::atomic<int> captures = 0;
  // Streams of one context may share a hardware queue, where a gate would stop them all.
  std::atomic<bool> has_thread_clients = false;
  // Until then all its work passes, so that it can end or answer a signal.
  std::atomic<Nanos> open_until{};
  // Until then the program has a Ctrl-C or SIGTERM to answer, so no thread waits for long.
  std::atomic<Nanos> interrupted_until{};
  // It is draining before it dies of a signal, so no more work may start.
  std::atomic<bool> is_dying = false;
  KernelCopies kernel_copies{driver, clock};
  const uint64_t domain = random_id();

  bool is_interrupted() const { return clock.now() < interrupted_until.load(); }
};

}  // namespace sluice::share
