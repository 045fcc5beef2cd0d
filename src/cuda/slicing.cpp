#include "cuda/slicing.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>

#include "cuda/driver.h"
#include "sluice/share.h"

namespace sluice::cuda {
namespace {

// Round figures for one multiprocessor of a recent GPU. A slice need be only roughly right.
constexpr double kBytesPerSecond = 20e9;
constexpr double kFlopsPerSecond = 80e9;
// Work of up to this many slices' length runs whole, since each cut costs throughput.
constexpr double kTolerance = 2;

template <class Function>
Function* if_preloaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

const auto kAskLimit = if_preloaded<decltype(sluice_slice_seconds)>("sluice_slice_seconds");

}  // namespace

int64_t blocks_per_slice(const runtime::Launch& launch, int multiprocessors, int resident_blocks) {
  const double whole =
      std::max(launch.work.bytes / kBytesPerSecond, launch.work.flops / kFlopsPerSecond) /
      multiprocessors;
  if (launch.slice_seconds <= 0 || whole <= kTolerance * launch.slice_seconds) return launch.tasks;
  const int64_t wave =
      std::max(multiprocessors * resident_blocks / launch.cluster, 1) * launch.cluster;
  const double slices = std::ceil(whole / launch.slice_seconds);
  const int64_t waves = std::llround(std::ceil(1.0 * launch.tasks / wave) / slices + 0.25);
  return std::min(launch.tasks, std::max<int64_t>(waves, 1) * wave);
}

double slice_seconds(runtime::Stream stream) { return kAskLimit ? kAskLimit(stream) : 0; }

// A graph can't be cut later, so a capturing stream has the limit even while its client is alone.
double future_slice_seconds() {
  if (!kAskLimit) return 0;
  CUstream stream = nullptr;
  CUgraph graph = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "can't create a stream");
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "can't capture");
  const double seconds = slice_seconds(stream);
  check(driver().cuStreamEndCapture(stream, &graph), "can't capture");
  driver().cuGraphDestroy(graph);
  driver().cuStreamDestroy(stream);
  return seconds;
}

void declare_cost(const loop::Work& work, double share) {
  static const auto tell = if_preloaded<decltype(sluice_declare_cost)>("sluice_declare_cost");
  if (tell) tell(work.flops * share, work.bytes * share);
}

}  // namespace sluice::cuda
