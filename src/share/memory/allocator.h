#pragma once

#include <set>

#include "share/memory/movable_memory.h"
#include "share/runtime/environment.h"

namespace sluice::share {

// cuMemAlloc and its relatives, on movable memory. The memory must be resident for `allocate` and
// `set_peer_access`.
class Allocator {
 public:
  static constexpr size_t kLeastSize = 2 << 20;  // A page of a GPU.

  struct Range {
    CUdeviceptr start;
    size_t bytes;     // As the program asked.
    size_t reserved;  // In whole pages.
    CUcontext context;
    CUdevice device;
  };

  Allocator(Environment& environment, MovableMemory& movable)
      : environment_(environment), movable_(movable) {}

  // In the current context, which is on that device.
  CUresult allocate(CUdeviceptr& pointer, size_t bytes, CUdevice device);
  // False if it isn't ours. Like cuMemFree, it waits for the context's work.
  bool free(CUdeviceptr pointer);
  // What was freed during a capture, if none is under way any more.
  void release_freed();
  void free_all(CUcontext gone);
  // The allocation that holds that address.
  std::optional<Range> find(CUdeviceptr address);

  // Whether `device` may use what is allocated in `owner`, now and later.
  CUresult set_peer_access(CUdevice device, CUcontext owner, bool is_allowed);

 private:
  CUresult grant(const Range& range, CUdevice device, bool is_allowed = true);
  void release(const Range& range, size_t mapped);

  Environment& environment_;
  const Driver& driver_ = environment_.driver;
  MovableMemory& movable_;
  std::mutex mutex_;
  std::map<CUdeviceptr, Range, std::greater<>> ranges_;
  std::vector<Range> freed_;  // Work may still use them.
  std::map<CUcontext, std::set<CUdevice>> peers_;
};

}  // namespace sluice::share
