#pragma once

#include <memory>

#include "graph/attributes.h"

namespace sluice::runtime {

using graph::Ints;

// A CUstream. The CPU has none, and null is CUDA's default stream.
using Stream = void*;

// An address on a device. `owner` keeps it valid, and means something only to whoever allocated it.
struct Memory {
  void* data = nullptr;
  std::shared_ptr<void> owner;
};

// How a tensor lies in memory, once every size is known.
struct TensorSpec {
  DType dtype = DType::kUInt8;
  Ints sizes;
  Ints strides;  // In elements, and never negative.

  // From the first element to the end of the last.
  size_t span_bytes() const;
  bool operator==(const TensorSpec&) const = default;
};

}  // namespace sluice::runtime
