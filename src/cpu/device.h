#pragma once

#include <memory>

namespace sluice::runtime {
class Device;
}

namespace sluice::cpu {

// Kernels go through $CXX, or else c++, and run on OpenMP's threads.
std::shared_ptr<runtime::Device> open_device();

}  // namespace sluice::cpu
