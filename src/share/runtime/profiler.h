#pragma once

#include "share/ipc/membership.h"
#include "share/profile/catalog.h"
#include "share/profile/sampler.h"
#include "share/runtime/environment.h"
#include "share/runtime/stream_queue.h"

namespace sluice::share {

// Says what a client's operations will take, and learns that by timing some of them.
class Profiler {
 public:
  struct Estimate {
    Demand demand;
    Kind kind;
    bool is_settled;
    int64_t wave;
  };

  Profiler(const Gpu& gpu, Environment& environment, Membership& membership)
      : gpu_(gpu), environment_(environment), membership_(membership) {}

  // Gives the ticket its profile and demand, and says whether it is a sample.
  void describe(Ticket& ticket, const Operation& operation, const Annotation* annotation);
  // Of a timed record that has finished.
  void measure(StreamQueue& queue, Record& record);

  // With no annotation, a kernel counts as the longest call that starts with it.
  Estimate estimate(const Operation& operation, const Annotation* annotation);
  // A graph shows only a call's kernel, which may have been timed for a much smaller call.
  void note_captured(const Operation& kernel, Nanos duration);
  // Over all the kernels that a library has picked for that call, once they have been timed.
  std::optional<Nanos> longest_duration(const Annotation& call);
  // For `sluice top`. Null says that it is cut.
  void explain(Profile& profile, const char* why_whole);
  void mark_cut(const Annotation& call);
  // For a handle that the driver may reuse.
  void forget(const Operation& operation);

  void export_to(SavedKernels& saved);
  // Gives the client a row of that name in the trace.
  void start_track(std::string_view name);
  uint32_t track() const { return track_; }
  // To `sluice top` and the trace.
  void report(Nanos time);

 private:
  using Lock = std::unique_lock<BriefMutex>;

  Profile& find(Lock& lock, const Operation& operation, const Annotation* annotation);

  const Gpu& gpu_;
  Environment& environment_;
  Membership& membership_;
  BriefMutex mutex_;  // Never held across a driver call.
  Catalog catalog_{environment_.saved_kernels, gpu_.sm_count};
  ProfileSampler sampler_;
  std::atomic<uint32_t> track_ = 0;
  Mask traced_gate_ = kAdmitNone;
  std::pair<uint64_t, uint64_t> traced_memory_;
  Nanos last_report_{};
};

struct KernelFacts {
  std::string name;
  int blocks_per_sm = 1;
};

// This may load the kernel.
KernelFacts inspect_kernel(const Driver& driver, const Operation& kernel);

}  // namespace sluice::share
