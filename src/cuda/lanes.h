#pragma once

#include "cuda/tiling.h"

namespace sluice::cuda {

// The first half of a tiling: the kernel's loops merged, and the most lanes with which all its
// accesses that run along memory are wide.
Tiling choose_lanes(loop::Kernel kernel, int lane_var, std::span<const int64_t> hints);

}  // namespace sluice::cuda
