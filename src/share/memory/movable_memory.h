#pragma once

#include <map>
#include <optional>
#include <ranges>

#include "share/memory/host_store.h"

namespace sluice::share {

using MemoryHandle = CUmemGenericAllocationHandle;

// CUDA's virtual memory calls, with handles and addresses that stay the same while the memory
// behind them goes to the host and back. A call gives nothing if its handle or address isn't ours.
class MovableMemory {
 public:
  explicit MovableMemory(const Driver& driver) : driver_(driver) {}

  CUresult create(MemoryHandle& handle, size_t bytes, const CUmemAllocationProp& kind);
  std::optional<MemoryHandle> retain(CUdeviceptr address);
  bool release(MemoryHandle handle);
  std::optional<CUresult> map(CUdeviceptr address, size_t bytes, size_t offset,
                              MemoryHandle handle);
  std::optional<CUresult> unmap(CUdeviceptr address, size_t bytes);
  // After the driver has granted it.
  void note_access(CUdeviceptr address, size_t bytes, std::span<const CUmemAccessDesc> access);

  // The driver's handle, which is good while the memory is resident.
  MemoryHandle physical(MemoryHandle handle);
  // Another process or a device may use it from now on, so it never moves again.
  MemoryHandle fix(MemoryHandle handle);
  std::vector<std::pair<MemoryHandle, size_t>> fix(CUdeviceptr address, size_t bytes);

  struct Totals {
    uint64_t movable = 0, swapped = 0, shared = 0;
  };
  Totals totals(CUdevice device);

  // These two need a context of that device, and no work that could touch the memory. They copy on
  // `stream`. After a failure every block is whole, on the GPU or on the host.

  // Moves at least `bytes`, if that much is movable. `make_room` is to have the store spare so
  // much.
  CUresult evict(CUdevice device, uint64_t bytes, HostStore& store, CUstream stream,
                 const std::function<bool(uint64_t)>& make_room,
                 const std::function<void()>& on_progress);
  CUresult restore(CUdevice device, CUstream stream, const std::function<void()>& on_progress);
  // Once nothing is swapped out.
  void forget_saved();

 private:
  // A mapping.
  struct View {
    size_t bytes, offset;
    std::vector<CUmemAccessDesc> access;
    bool is_mapped = true;
  };
  // What one handle stands for.
  struct Block {
    CUmemAllocationProp kind;
    size_t bytes;
    MemoryHandle physical;  // Or zero.
    int references = 1;
    std::map<CUdeviceptr, View> views;
    bool is_fixed = false;
    bool is_out = false;  // Its contents are those in `saved`.
    HostStore::Extents saved;

    // Of a view through which its own GPU can read and write all of it, or zero.
    CUdeviceptr find_window() const;
  };
  using Views = std::map<CUdeviceptr, Block*>;

  Block* find(MemoryHandle handle);
  std::ranges::subrange<Views::iterator> views_in(CUdeviceptr address, size_t bytes);
  void drop_if_unused(Block& block);
  std::vector<Block*> choose(CUdevice device, uint64_t bytes);
  CUresult copy(const Block& block, CUstream stream);
  CUresult copy_through(const Block& block, CUdeviceptr on_gpu, CUstream stream);
  void take_off_gpu(Block& block);
  CUresult put_on_gpu(Block& block);

  const Driver& driver_;
  std::mutex mutex_;
  std::map<MemoryHandle, std::unique_ptr<Block>> blocks_;  // A handle is its block's address.
  Views views_;
  std::map<CUdevice, Totals> known_totals_;  // Cleared by any change.
};

}  // namespace sluice::share
