#pragma once

#include <functional>

#include "runtime/memory.h"

namespace sluice::runtime {

class Device;

// The program that an executable runs in. All device memory comes from it, so that under PyTorch
// every buffer is in the caching allocator. Several threads may call it at once.
class Host {
 public:
  virtual ~Host() = default;

  // Aligned to 64 bytes. It may be dropped while work that uses it is still queued on `stream`.
  virtual Memory allocate(const TensorSpec& spec, Stream stream) = 0;
  // The same memory, as a tensor of another shape.
  virtual Memory view(Memory memory, const TensorSpec& /*spec*/) { return memory; }
  // Whether kernels and routines may read a constant where it lies, with no copy.
  virtual bool reads_host_memory() const { return false; }

  // Runs `work`, which computes or launches, with none of the host's locks held.
  virtual void unlocked(const std::function<void()>& work) { work(); }

  // Runs `work`, which records launches on `capturing` for replays on `stream`. Routines must
  // enqueue on `capturing` meanwhile. Until the result is dropped, memory that is allocated and
  // dropped meanwhile may be used again only by recordings for `stream`.
  virtual std::shared_ptr<void> isolate(Stream stream, Stream capturing,
                                        const std::function<void()>& work) = 0;

  // The device's copy of a constant, which `upload` makes. A host may give one that it has.
  virtual Memory share(const Tensor& /*constant*/, const std::function<Memory()>& upload) {
    return upload();
  }
};

// For a process with no framework: the device's own allocator. Executables that have one such host
// have one copy of each distinct constant.
std::shared_ptr<Host> make_plain_host(std::shared_ptr<Device> device);

}  // namespace sluice::runtime
