#include "runtime/memory.h"

namespace sluice::runtime {

size_t TensorSpec::span_bytes() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) return 0;
    last += (sizes[axis] - 1) * strides[axis];
  }
  return (last + 1) * size_of(dtype);
}

}  // namespace sluice::runtime
