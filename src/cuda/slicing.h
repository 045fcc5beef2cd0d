#pragma once

#include "runtime/device.h"

// The link to the scheduler, which is there only in a program that `sluice run` started.
namespace sluice::cuda {

// How many of a launch's blocks may run as one kernel. A slice has whole clusters, and fills each
// multiprocessor with its `resident_blocks` a whole number of times.
int64_t blocks_per_slice(const runtime::Launch& launch, int multiprocessors, int resident_blocks);

// The scheduler's limits for kernels on this stream.
runtime::SliceLimits slice_limits(runtime::Stream stream);
// The same, for when a higher client comes.
runtime::SliceLimits future_slice_limits();
// Tells the scheduler that the thread's next kernel does this share of the work.
void declare_cost(const loop::Work& work, double share);

}  // namespace sluice::cuda
