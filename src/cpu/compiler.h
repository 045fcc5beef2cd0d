#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/device.h"

namespace sluice::cpu {

// Compiles C++ into a shared library with $CXX, or else c++, and gives the library's bytes.
std::string compile_library(const std::string& source, std::span<const std::string> flags);

// Each kernel's KernelFunction. Those that the cache lacks take one compiler run for each core.
std::vector<void*> build_kernels(std::span<const runtime::KernelCode* const> kernels);

}  // namespace sluice::cpu
