#pragma once

#include <map>
#include <shared_mutex>

#include "share/clock.h"
#include "share/runtime/context.h"
#include "share/runtime/operation.h"

namespace sluice::share {

// Part of a GPU's SMs, as a green context. A long kernel that runs there leaves the rest to a
// higher client. The program's streams never move: such a kernel takes a detour, between two
// events.
class SmPartition {
 public:
  SmPartition(Context& context, double sm_share, const Clock& clock)
      : context_(context), sm_share_(sm_share), clock_(clock) {}

  // Issues it in order with its stream: inside if it can, and else as it is.
  CUresult issue(const KernelLaunch& launch);
  // A green context would keep its primary context alive. The next launch makes a new one.
  void close();
  // This never waits for the GPU.
  void close_if_unused();

 private:
  // Null if there can be none.
  CUstream detour_of(CUstream stream) noexcept;
  void open();
  void destroy();
  bool order(CUstream first, CUstream then);

  Context& context_;
  const Driver& driver_ = context_.driver;
  const double sm_share_;
  const Clock& clock_;
  std::shared_mutex in_use_;
  std::mutex mutex_;
  CUgreenCtx green_ = nullptr;
  std::map<CUstream, CUstream> detours_;
  std::atomic<Nanos> unused_from_ = Clock::kNever;
  bool has_failed_ = false;
};

}  // namespace sluice::share
