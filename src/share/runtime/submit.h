#pragma once

#include "share/runtime/process.h"

namespace sluice::share {

// Schedules a KernelLaunch, GraphLaunch or Transfer, and issues it. The program's call goes ahead
// whatever goes wrong in here.
template <class Launch>
CUresult submit(Process& process, Launch launch) noexcept;

// A thread's call that may wait for the GPU. It polls at its end, so the timer need not meanwhile.
class Synchronisation {
 public:
  void begin(Process& process);
  void end(Process& process);

 private:
  Poller* poller_ = nullptr;
  Nanos called_{};
};

// While one lives, everything that the thread issues is one operation: a library call counts once,
// however many kernels it launches. Of nested ones the outermost counts.
class LibraryCall {
 public:
  explicit LibraryCall(const Annotation& annotation) : annotation(annotation) {
    if (!this_thread.library_call) this_thread.library_call = this;
  }
  LibraryCall(const LibraryCall&) = delete;
  ~LibraryCall() {
    if (this_thread.library_call == this) this_thread.library_call = nullptr;
    if (ticket.queue) ticket.queue->client.track(ticket, true);
  }

  const Annotation annotation;
  Residence residence;
  Ticket ticket;  // From its first launch on, which also tells us its stream.
};

// While one lives, what the thread issues is noted and not run. This shows which kernels a library
// would pick, at no cost in GPU time or memory, and it leaves nothing in a graph under capture.
class DryRun {
 public:
  // What an allocation gets during a capture, where a real one would be a node.
  static constexpr CUdeviceptr kPretendAddress = CUdeviceptr{1} << 46;
  // False once the program has been seen to get a launch function that we don't hook.
  static inline std::atomic<bool> is_safe = true;

  DryRun() { this_thread.dry_run = this; }
  DryRun(const DryRun&) = delete;
  ~DryRun() { this_thread.dry_run = nullptr; }

  std::vector<Operation> operations;
  bool allocates = false;
};

}  // namespace sluice::share
