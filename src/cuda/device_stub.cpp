#include "cuda/device.h"
#include "support/error.h"

namespace sluice::cuda {

std::shared_ptr<runtime::Device> open_device(int /*index*/) {
  fail<UnsupportedError>("this build of Sluice has no CUDA: its headers were not found");
}

}  // namespace sluice::cuda
