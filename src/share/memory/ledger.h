#pragma once

#include <map>

#include "share/runtime/client.h"

namespace sluice::share {

// Memory as the program names it. A pointer and a handle may have the same value.
struct Allocation {
  enum Space : uint8_t { kPointer, kHandle };
  Space space;
  uint64_t name;

  auto operator<=>(const Allocation&) const = default;
};

// The device memory that a process's clients hold, against their caps.
class Ledger {
 public:
  // On success it names the allocation, and may correct its size.
  using Allocate = std::function<CUresult(Allocation&, size_t& bytes)>;

  // CUDA's out-of-memory error if the cap forbids it, or else what `allocate` gives.
  CUresult charge(Client& client, size_t bytes, bool is_pooled, const Allocate& allocate);

  // Physical memory lasts while it has a handle or a mapping.
  void retain(Allocation handle);
  void map(CUdeviceptr address, Allocation handle);
  void unmap(CUdeviceptr address, size_t bytes);
  void release(Allocation allocation);
  void release_all(CUcontext context);

 private:
  struct Holding {
    Membership* owner;
    CUcontext context;  // Null for memory that outlives contexts.
    int64_t bytes;
    int references = 1;
  };

  std::recursive_mutex mutex_;
  std::map<Allocation, Holding> holdings_;
  std::map<CUdeviceptr, Allocation> mappings_;
  std::atomic<bool> uses_pools_ = false;
};

// Corrects what cuMemGetInfo says.
void apply_cap(const Client& client, size_t* free, size_t* total);

}  // namespace sluice::share
