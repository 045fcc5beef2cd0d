#pragma once

#include "cuda/tiling.h"
#include "runtime/device.h"

namespace sluice::cuda {

// For a kernel of attention. It calls attention.cuh.
runtime::KernelCode generate_attention(const loop::Kernel& kernel, std::span<const int64_t> hints,
                                       bool wide, const Gpu& gpu);

}  // namespace sluice::cuda
