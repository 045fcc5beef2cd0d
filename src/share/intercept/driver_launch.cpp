// Kernel launches.

#include "share/intercept/hook.h"

namespace sluice::share {
namespace {

constexpr auto launch_kernel = [](auto next, CUfunction function, unsigned grid_x, unsigned grid_y,
                                  unsigned grid_z, unsigned block_x, unsigned block_y,
                                  unsigned block_z, unsigned shared_bytes, CUstream stream,
                                  auto... arguments) {
  stream = next.stream(stream);
  const Work work{.handle = function,
                  .grid = {grid_x, grid_y, grid_z},
                  .threads = block_x * block_y * block_z,
                  .shared_bytes = shared_bytes,
                  .is_movable = true};
  return submit(work, stream, [&](CUstream on) {
    return next(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, on,
                arguments...);
  });
};

constexpr auto launch_configured = [](auto next, const CUlaunchConfig* given, CUfunction function,
                                      auto... arguments) {
  if (!given) return next(given, function, arguments...);
  CUlaunchConfig config = *given;
  config.hStream = next.stream(config.hStream);
  const Work work{.handle = function,
                  .grid = {config.gridDimX, config.gridDimY, config.gridDimZ},
                  .threads = config.blockDimX * config.blockDimY * config.blockDimZ,
                  .shared_bytes = config.sharedMemBytes,
                  // Attributes may tie a kernel to its stream or to its neighbours.
                  .is_movable = config.numAttrs == 0};
  return submit(work, config.hStream, [&](CUstream on) {
    config.hStream = on;
    return next(&config, function, arguments...);
  });
};

}  // namespace

SLUICE_HOOK_BOTH(cuLaunchKernel, _ptsz, launch_kernel);
SLUICE_HOOK_BOTH(cuLaunchCooperativeKernel, _ptsz, launch_kernel);
SLUICE_HOOK_BOTH(cuLaunchKernelEx, _ptsz, launch_configured);

}  // namespace sluice::share
