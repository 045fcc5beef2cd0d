#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/device.h"

namespace sluice::cuda {

// Each kernel's machine code, from the cache or else from NVRTC on every core. It needs no GPU.
std::vector<std::string> compile_kernels(std::span<const runtime::KernelCode* const> kernels,
                                         int capability);

}  // namespace sluice::cuda
