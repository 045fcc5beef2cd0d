#pragma once

#include <functional>

#include "runtime/memory.h"

namespace sluice::runtime {

// The program that an executable runs in. All device memory comes from it, so that under PyTorch
// every buffer is in the caching allocator. Several threads may call it at once.
class Host {
 public:
  virtual ~Host() = default;

  // Aligned to 64 bytes. It may be dropped while work that uses it is still queued on `stream`.
  virtual Memory allocate(const TensorSpec& spec, Stream stream) = 0;
  // Whether kernels and routines may read a constant where it lies, with no copy.
  virtual bool reads_host_memory() const { return false; }

  // Runs `work`, which captures `stream`. Routines must enqueue there meanwhile, and the memory
  // that they allocate must stay reserved until the result is dropped.
  virtual std::shared_ptr<void> isolate(Stream /*stream*/, const std::function<void()>& work) {
    work();
    return nullptr;
  }
};

}  // namespace sluice::runtime
