#include "cuda/slicing.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>

#include "sluice/share.h"

namespace sluice::cuda {
namespace {

// Round figures for one multiprocessor of a recent GPU. A slice need be only roughly right.
constexpr double kBytesPerSecond = 20e9;
constexpr double kFlopsPerSecond = 80e9;

#define IF_PRELOADED(function) \
  reinterpret_cast<decltype(&(function))>(dlsym(RTLD_DEFAULT, #function))

}  // namespace

int64_t blocks_per_slice(const runtime::Launch& launch, int multiprocessors, int resident_blocks) {
  const double whole =
      std::max(launch.work.bytes / kBytesPerSecond, launch.work.flops / kFlopsPerSecond) /
      multiprocessors;
  if (launch.slice_seconds <= 0 || whole <= SLUICE_SLICES_LEFT_WHOLE * launch.slice_seconds)
    return launch.tasks;
  const int64_t wave =
      std::max(multiprocessors * resident_blocks / launch.cluster, 1) * launch.cluster;
  const double slices = std::ceil(whole / launch.slice_seconds);
  const int64_t waves = std::llround(std::ceil(1.0 * launch.tasks / wave) / slices + 0.25);
  return std::min(launch.tasks, std::max<int64_t>(waves, 1) * wave);
}

double slice_seconds(runtime::Stream stream) {
  static const auto ask = IF_PRELOADED(sluice_slice_seconds);
  return ask ? ask(stream) : 0;
}

double future_slice_seconds() {
  static const auto ask = IF_PRELOADED(sluice_shortest_slice_seconds);
  return ask ? ask() : 0;
}

void declare_cost(const loop::Work& work, double share) {
  static const auto tell = IF_PRELOADED(sluice_declare_cost);
  if (tell) tell(work.flops * share, work.bytes * share);
}

}  // namespace sluice::cuda
