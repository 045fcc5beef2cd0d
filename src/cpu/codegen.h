#pragma once

#include "runtime/device.h"

namespace sluice::cpu {

// Runs tasks [begin, end), and gives nonzero if an index was out of range.
using KernelFunction = int (*)(const int64_t* arguments, int64_t begin, int64_t end);

// C++ whose innermost loops the compiler vectorises.
runtime::KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints);

std::string prelude();

}  // namespace sluice::cpu
