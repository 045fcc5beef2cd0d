#include "cuda/slicing.h"

#include <dlfcn.h>

#include <algorithm>

#include "gpu/cost_model.h"
#include "sluice/share.h"

namespace sluice::cuda {
namespace {

#define IF_PRELOADED(function) \
  reinterpret_cast<decltype(&(function))>(dlsym(RTLD_DEFAULT, #function))

runtime::SliceLimits limits_of(double seconds) {
  static const auto may_round = IF_PRELOADED(sluice_slices_may_round);
  return {seconds, seconds > 0 && may_round && may_round() ? seconds : 0};
}

}  // namespace

int64_t blocks_per_slice(const runtime::Launch& launch, int multiprocessors, int resident_blocks) {
  const gpu::Cost cost{static_cast<double>(launch.work.flops),
                       static_cast<double>(launch.work.bytes)};
  const int64_t wave =
      std::max(multiprocessors * resident_blocks / launch.cluster, 1) * launch.cluster;
  return gpu::blocks_per_slice(launch.tasks, wave,
                               gpu::estimate(cost, gpu::kScalarFlops, multiprocessors),
                               launch.slice_seconds);
}

runtime::SliceLimits slice_limits(runtime::Stream stream) {
  static const auto ask = IF_PRELOADED(sluice_slice_seconds);
  return limits_of(ask ? ask(stream) : 0);
}

runtime::SliceLimits future_slice_limits() {
  static const auto ask = IF_PRELOADED(sluice_shortest_slice_seconds);
  return limits_of(ask ? ask() : 0);
}

void declare_cost(const loop::Work& work, double share) {
  static const auto tell = IF_PRELOADED(sluice_declare_cost);
  if (tell) tell(work.flops * share, work.bytes * share);
}

}  // namespace sluice::cuda
