#pragma once

#include <memory>

namespace sluice::runtime {
class Device;
}

namespace sluice::cuda {

// Makes the GPU's primary context current. An Error if this build or this machine has no CUDA.
std::shared_ptr<runtime::Device> open_device(int index);

}  // namespace sluice::cuda
