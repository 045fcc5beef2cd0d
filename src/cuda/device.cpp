#include "cuda/device.h"

#include "support/error.h"

namespace sluice::cuda {

std::shared_ptr<runtime::Device> open_device(int) { fail<UnsupportedError>("no CUDA yet"); }

}  // namespace sluice::cuda
