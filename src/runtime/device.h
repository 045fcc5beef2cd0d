#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "loop/schedule.h"
#include "runtime/memory.h"

namespace sluice::runtime {

// A kernel as source. Its arguments are the buffers' addresses and then the sizes' values.
struct KernelCode {
  // It ends in a hash. Kernels with one name have one source and the same candidates, and differ in
  // their tasks only if they have no candidates.
  std::string name;
  std::string source;
  std::vector<const loop::Buffer*> buffers;
  graph::Shape sizes;
  graph::Size tasks;  // Parts that may run in any order, or at once: a GPU's blocks.
  int threads = 1;    // In a block.
  int cluster = 1;    // This many neighbouring blocks work together.
  bool serial = false;
  int shared_bytes = 0;  // Of dynamic shared memory, for each block.
  // Other code for the same work and arguments, for the device to time and choose among.
  std::vector<KernelCode> candidates;
  std::string binary;  // Its machine code, if it came with that in place of source.
};

struct Launch {
  void* function = nullptr;
  int64_t tasks = 0;
  int threads = 1;
  int cluster = 1;
  bool serial = false;
  int buffer_count = 0;
  loop::Work work;
  double slice_seconds = 0;  // Unless zero, it runs as kernels that take no longer than this.
  bool may_overlap = false;  // Its blocks may start, and wait, while the kernel before it ends.
  int* bad_index = nullptr;  // One of allocate_flags(), for an index out of range to set.
};

// How long a kernel may take, for a higher client's sake. Zero means that there is no limit.
struct SliceLimits {
  double kernel_seconds = 0;  // A generated kernel's slices give the bits that it gives whole.
  double call_seconds = 0;    // A library call's may not, so the client must have allowed that.

  bool operator==(const SliceLimits&) const = default;
};

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

// Launches, recorded once to be enqueued many times.
class Recording {
 public:
  virtual ~Recording() = default;
  virtual void replay(Stream stream) = 0;
};

// A processor and its code generator. Every method may be called from any thread.
class Device {
 public:
  virtual ~Device() = default;

  virtual loop::Target target() const = 0;
  // The kernel's ExprPool must be current. Unless `wide`, indices may be 32-bit.
  virtual KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints,
                              bool wide) const = 0;
  // What the kernels' sources are compiled after.
  virtual std::string prelude() const = 0;
  // A function for each kernel, valid until the process ends. No two kernels have one name.
  virtual std::vector<void*> build(std::span<const KernelCode* const> kernels) = 0;

  // For another process, which may have no compiler: the kernels' machine code as one file, and
  // their functions from that file. A processor with all of features() can run them.
  virtual std::string export_kernels(std::span<const KernelCode> /*kernels*/) const {
    throw UnsupportedError("this device's kernels can't be saved");
  }
  virtual std::vector<void*> import_kernels(std::span<const KernelCode> /*kernels*/,
                                            const std::filesystem::path& /*file*/) {
    throw UnsupportedError("this device's kernels can't be loaded");
  }
  virtual std::vector<std::string> features() const { return {}; }

  // The calling thread is about to use the device.
  virtual void activate() {}
  // With no flag for it, an index out of range is an InputError, now or from a later synchronize().
  virtual void launch(const Launch& launch, std::span<int64_t> arguments, Stream stream) = 0;
  // Kernels need each buffer to start on a multiple of this.
  virtual size_t alignment() const { return 1; }
  virtual Memory allocate(size_t bytes, Stream stream) = 0;
  // Zeros in host memory that kernels can write. Null if launch() waits for its kernel.
  virtual std::shared_ptr<int[]> allocate_flags(size_t /*count*/) { return nullptr; }
  // Either side may be host memory.
  virtual void transfer(const Copy& copy, Stream stream) = 0;
  virtual void synchronize(Stream /*stream*/) {}

  virtual SliceLimits slice_limits(Stream /*stream*/) const { return {}; }
  // What they will be when a higher client comes.
  virtual SliceLimits future_slice_limits() const { return {}; }

  // Whether launches on the stream may now be recorded, or replaced by a replay.
  virtual bool can_replay(Stream /*stream*/) const { return false; }
  // Records what `work` enqueues on the stream that it is given, to be replayed on `stream`. Null
  // if another thread is recording.
  virtual std::unique_ptr<Recording> record(Stream /*stream*/,
                                            const std::function<void(Stream)>& /*work*/) {
    return nullptr;
  }
  // Within the device's memory.
  virtual void copy_all(std::span<const Copy> copies, Stream stream) {
    for (const Copy& copy : copies) transfer(copy, stream);
  }
};

}  // namespace sluice::runtime
