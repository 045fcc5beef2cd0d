#pragma once

#include "cuda/tiling.h"
#include "runtime/device.h"

namespace sluice::cuda {

// For a kernel with a contraction. It calls matmul.cuh.
runtime::KernelCode generate_matmul(const loop::Kernel& kernel, std::span<const int64_t> hints,
                                    bool wide, const Gpu& gpu);

}  // namespace sluice::cuda
