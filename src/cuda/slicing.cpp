#include "cuda/slicing.h"

#include <dlfcn.h>

#include <algorithm>

#include "sluice/share.h"

namespace sluice::cuda {
namespace {

// Round figures for one multiprocessor of a recent GPU. A slice need be only roughly right.
constexpr double kBytesPerSecond = 20e9;
constexpr double kFlopsPerSecond = 150e9;
constexpr int kResidentThreads = 2048;

template <class Function>
Function* if_preloaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

}  // namespace

int64_t blocks_per_slice(const runtime::Launch& launch, double seconds, int multiprocessors) {
  const double whole =
      std::max(launch.work.bytes / kBytesPerSecond, launch.work.flops / kFlopsPerSecond) /
      multiprocessors;
  if (seconds <= 0 || whole <= seconds) return launch.tasks;
  const int64_t wave = int64_t{multiprocessors} * kResidentThreads / launch.threads /
                       launch.cluster * launch.cluster;
  const auto waves = static_cast<int64_t>(launch.tasks * seconds / whole) / wave;
  return std::min(launch.tasks, std::max<int64_t>(waves, 1) * wave);
}

double slice_seconds(runtime::Stream stream) {
  static const auto ask = if_preloaded<decltype(sluice_slice_seconds)>("sluice_slice_seconds");
  return ask ? ask(stream) : 0;
}

void declare_cost(const loop::Work& work, double share) {
  static const auto tell = if_preloaded<decltype(sluice_declare_cost)>("sluice_declare_cost");
  if (tell) tell(work.flops * share, work.bytes * share);
}

}  // namespace sluice::cuda
