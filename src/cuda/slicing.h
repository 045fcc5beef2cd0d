#pragma once

#include "runtime/device.h"

// The link to the scheduler, which is there only in a program that `sluice run` started.
namespace sluice::cuda {

// How many of a launch's blocks may run as one kernel, if that should take `seconds` at most. Zero
// seconds means no limit. A slice has whole clusters, and enough blocks to fill the GPU.
int64_t blocks_per_slice(const runtime::Launch& launch, double seconds, int multiprocessors);

// The scheduler's limit for a kernel on this stream.
double slice_seconds(runtime::Stream stream);
// Tells the scheduler that the thread's next kernel does this share of the work.
void declare_cost(const loop::Work& work, double share);

}  // namespace sluice::cuda
