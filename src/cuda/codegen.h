#pragma once

#include "cuda/tiling.h"
#include "runtime/device.h"

namespace sluice::cuda {

// The kernel's last parameter is the number of its first block, so that it can run in slices.
runtime::KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints, bool wide,
                             const Gpu& gpu);

// The kernel of copy_all.cu.
runtime::KernelCode copy_kernel();

// What kernels are compiled after is these two: inline PTX, and plain CUDA C++.
std::string_view ptx_prelude();
std::string portable_prelude();

}  // namespace sluice::cuda
