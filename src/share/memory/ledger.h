#pragma once

#include <map>

#include "share/memory/swapper.h"

namespace sluice::share {

// Memory as the program names it. A pointer and a handle may have the same value.
struct Allocation {
  enum Space : uint8_t { kPointer, kHandle, kArray };
  Space space;
  uint64_t name;

  auto operator<=>(const Allocation&) const = default;
};

// The device memory that a process's clients hold, against their caps.
class Ledger {
 public:
  struct Request {
    Client& client;
    size_t bytes;
    CUmemoryPool pool = nullptr;  // With its stream, if it is stream-ordered.
    CUstream stream = nullptr;
  };
  // On success it names the allocation, and may correct its size.
  using Allocate = std::function<CUresult(Allocation&, size_t& bytes)>;

  Ledger(Pools& pools, Swapper& swapper) : pools_(pools), swapper_(swapper) {}

  // CUDA's out-of-memory error if the cap forbids it or no room can be made.
  CUresult charge(const Request& request, const Allocate& allocate);
  // A graph's own allocations take memory when it is launched.
  void note_graph(CUgraphExec exec, uint64_t footprint);
  CUresult charge_graph(Client& client, CUgraphExec exec, const std::function<CUresult()>& launch);

  // Physical memory lasts while it has a handle or a mapping.
  void retain(Allocation handle);
  void map(CUdeviceptr address, Allocation handle);
  void unmap(CUdeviceptr address, size_t bytes);
  void release(Allocation allocation);
  void release_all(CUcontext context);

  // Corrects what cuMemGetInfo says, for the cap and for what others would give up.
  void correct(Client& client, size_t& free, size_t& total);

 private:
  struct Holding {
    Client* owner;
    CUmemoryPool pool;
    int64_t bytes;
    CUcontext context = nullptr;  // Null for memory that outlives contexts.
    int references = 1;
  };

  void book(const Holding& holding, int64_t bytes);
  bool is_within_cap(Client& client);
  std::optional<CUresult> allocate_within_cap(const Request& request, const Allocate& allocate);

  Pools& pools_;
  Swapper& swapper_;
  std::recursive_mutex mutex_;
  std::map<Allocation, Holding> holdings_;
  std::map<CUdeviceptr, Allocation> mappings_;
  LockedMap<CUgraphExec, uint64_t> footprints_;
};

}  // namespace sluice::share
