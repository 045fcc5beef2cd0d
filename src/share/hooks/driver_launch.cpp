// Kernel launches.

#include "share/hooks/hook.h"

namespace sluice::share {
namespace {

constexpr auto launch_kernel = [](auto next, CUfunction function, unsigned x, unsigned y,
                                  unsigned z, unsigned width, unsigned height, unsigned depth,
                                  unsigned shared_bytes, CUstream stream, void** parameters,
                                  void** extra = nullptr) {
  return schedule(KernelLaunch{function,
                               {x, y, z},
                               {width, height, depth},
                               shared_bytes,
                               next.stream(stream),
                               parameters,
                               extra,
                               {},
                               next.function});
};

constexpr auto launch_configured = [](auto next, const CUlaunchConfig* config, CUfunction function,
                                      void** parameters, void** extra) {
  if (!config) return next(config, function, parameters, extra);
  const auto& [x, y, z, width, height, depth, shared_bytes, stream, attributes, count] = *config;
  return schedule(KernelLaunch{function,
                               {x, y, z},
                               {width, height, depth},
                               shared_bytes,
                               next.stream(stream),
                               parameters,
                               extra,
                               {attributes, count},
                               next.function});
};

}  // namespace

SLUICE_HOOK_BOTH(cuLaunchKernel, _ptsz, launch_kernel);
SLUICE_HOOK_BOTH(cuLaunchCooperativeKernel, _ptsz, launch_kernel);
SLUICE_HOOK_BOTH(cuLaunchKernelEx, _ptsz, launch_configured);

}  // namespace sluice::share
