#pragma once

#include <cuda.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "share/clock.h"

namespace sluice::share {

class Context;

// Part of a GPU's SMs, as a green context. A long kernel that runs there leaves the rest to a
// higher client. The program's streams never move: such a kernel takes a detour, between two
// events.
class Enclosure {
 public:
  using Launch = std::function<CUresult(CUstream)>;

  explicit Enclosure(Context& context) : context_(context) {}

  // Launches in order with `stream`: inside if it can, and else on `stream` itself.
  CUresult run(CUstream stream, double sm_share, const Launch& launch);
  // A green context would keep its primary context alive. The next `run` makes a new one.
  void close();
  // While it exists, a higher client's kernels start a little later. This never waits for the GPU.
  void close_if_unused();

 private:
  // Null if there can be none.
  CUstream detour_of(CUstream stream, double sm_share) noexcept;
  void open(double sm_share);
  void destroy();
  bool order(CUstream first, CUstream then);

  Context& context_;
  std::shared_mutex in_use_;
  std::mutex mutex_;
  CUgreenCtx green_ = nullptr;
  std::map<CUstream, CUstream> detours_;
  std::atomic<Nanos> unused_from_ = Nanos::max();
  bool has_failed_ = false;
};

}  // namespace sluice::share
