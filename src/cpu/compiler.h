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

// As Device's methods of these names. The file is a shared library.
std::string export_kernels(std::span<const runtime::KernelCode> kernels);
std::vector<void*> import_kernels(std::span<const runtime::KernelCode> kernels,
                                  const std::filesystem::path& file);
std::vector<std::string> instruction_sets();

}  // namespace sluice::cpu
