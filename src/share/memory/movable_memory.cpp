#include "share/memory/movable_memory.h"

#include <algorithm>

namespace sluice::share {
namespace {

constexpr uint64_t kBatchSize = uint64_t{4} << 30;  // Between two signs of progress.

bool is_at(const CUmemAccessDesc& access, CUmemLocation location) {
  return access.location.type == location.type && access.location.id == location.id;
}

}  // namespace

CUdeviceptr MovableMemory::Block::find_window() const {
  const auto is_full = [&](const CUmemAccessDesc& one) {
    return is_at(one, kind.location) && one.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  };
  for (const auto& [address, view] : views) {
    if (view.bytes == bytes && std::ranges::any_of(view.access, is_full)) return address;
  }
  return 0;
}

MovableMemory::Block* MovableMemory::find(MemoryHandle handle) {
  const auto found = blocks_.find(handle);
  return found == blocks_.end() ? nullptr : found->second.get();
}

// Those that overlap the range.
auto MovableMemory::views_in(CUdeviceptr address, size_t bytes)
    -> std::ranges::subrange<Views::iterator> {
  auto first = views_.upper_bound(address);
  if (first != views_.begin()) {
    const auto& [start, block] = *std::prev(first);
    if (address - start < block->views.at(start).bytes) --first;
  }
  return {first, views_.lower_bound(address + std::max<size_t>(bytes, 1))};
}

CUresult MovableMemory::create(MemoryHandle& handle, size_t bytes,
                               const CUmemAllocationProp& kind) {
  auto block = std::make_unique<Block>(kind, bytes);
  if (const CUresult failure = driver_.cuMemCreate(&block->physical, bytes, &kind, 0))
    return failure;
  handle = reinterpret_cast<MemoryHandle>(block.get());
  const std::lock_guard lock(mutex_);
  known_totals_.clear();
  blocks_[handle] = std::move(block);
  return CUDA_SUCCESS;
}

std::optional<MemoryHandle> MovableMemory::retain(CUdeviceptr address) {
  const std::lock_guard lock(mutex_);
  const auto found = views_in(address, 1);
  if (found.empty()) return std::nullopt;
  ++found.front().second->references;
  return reinterpret_cast<MemoryHandle>(found.front().second);
}

bool MovableMemory::release(MemoryHandle handle) {
  const std::lock_guard lock(mutex_);
  Block* block = find(handle);
  if (!block) return false;
  --block->references;
  drop_if_unused(*block);
  return true;
}

void MovableMemory::drop_if_unused(Block& block) {
  known_totals_.clear();
  if (block.references > 0 || !block.views.empty()) return;
  if (block.physical) driver_.cuMemRelease(block.physical);
  blocks_.erase(reinterpret_cast<MemoryHandle>(&block));
}

std::optional<CUresult> MovableMemory::map(CUdeviceptr address, size_t bytes, size_t offset,
                                           MemoryHandle handle) {
  const std::lock_guard lock(mutex_);
  Block* block = find(handle);
  if (!block) return std::nullopt;
  if (const CUresult failure = driver_.cuMemMap(address, bytes, offset, block->physical, 0))
    return failure;
  (views_[address] = block)->views[address] = {bytes, offset};
  return CUDA_SUCCESS;
}

std::optional<CUresult> MovableMemory::unmap(CUdeviceptr address, size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto range = views_in(address, bytes);
  const std::vector<Views::value_type> found(range.begin(), range.end());
  if (found.empty()) return std::nullopt;

  // The range may hold mappings that aren't ours, and holes where ours are swapped out.
  CUresult result = CUDA_SUCCESS;
  CUdeviceptr from = address;
  const auto unmap_until = [&](CUdeviceptr end) {
    if (end > from && !result) result = driver_.cuMemUnmap(from, end - from);
  };
  for (const auto& [start, block] : found) {
    const View& view = block->views.at(start);
    if (view.is_mapped) continue;
    unmap_until(start);
    from = start + view.bytes;
  }
  unmap_until(address + bytes);
  if (result) return result;
  for (const auto& [start, block] : found) {
    views_.erase(start);
    block->views.erase(start);
    drop_if_unused(*block);
  }
  return result;
}

void MovableMemory::note_access(CUdeviceptr address, size_t bytes,
                                std::span<const CUmemAccessDesc> access) {
  const std::lock_guard lock(mutex_);
  known_totals_.clear();
  for (const auto& [start, block] : views_in(address, bytes)) {
    std::vector<CUmemAccessDesc>& granted = block->views.at(start).access;
    for (const CUmemAccessDesc& one : access) {
      std::erase_if(granted, [&](const auto& earlier) { return is_at(earlier, one.location); });
      if (one.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) granted.push_back(one);
    }
  }
}

MemoryHandle MovableMemory::physical(MemoryHandle handle) {
  const std::lock_guard lock(mutex_);
  const Block* block = find(handle);
  return block ? block->physical : handle;
}

MemoryHandle MovableMemory::fix(MemoryHandle handle) {
  const std::lock_guard lock(mutex_);
  Block* block = find(handle);
  if (!block) return handle;
  known_totals_.clear();
  block->is_fixed = true;
  return block->physical;
}

std::vector<std::pair<MemoryHandle, size_t>> MovableMemory::fix(CUdeviceptr address, size_t bytes) {
  const std::lock_guard lock(mutex_);
  known_totals_.clear();
  std::vector<std::pair<MemoryHandle, size_t>> fixed;
  for (const auto& [start, block] : views_in(address, bytes)) {
    block->is_fixed = true;
    fixed.emplace_back(block->physical, block->bytes);
  }
  return fixed;
}

MovableMemory::Totals MovableMemory::totals(CUdevice device) {
  const std::lock_guard lock(mutex_);
  const auto [known, is_stale] = known_totals_.try_emplace(device);
  Totals& totals = known->second;
  if (!is_stale) return totals;
  for (const auto& [handle, block] : blocks_) {
    if (block->kind.location.id != device) continue;
    if (block->is_out) {
      totals.swapped += block->bytes;
    } else if (block->is_fixed) {
      totals.shared += block->bytes;
    } else {
      totals.movable += block->bytes;
    }
  }
  return totals;
}

// Large blocks move fastest. The last is the smallest that will do.
std::vector<MovableMemory::Block*> MovableMemory::choose(CUdevice device, uint64_t bytes) {
  std::multimap<size_t, Block*> by_size;
  for (const auto& [handle, block] : blocks_) {
    if (block->kind.location.id == device && !block->is_out && !block->is_fixed)
      by_size.emplace(block->bytes, block.get());
  }
  std::vector<Block*> chosen;
  while (bytes > 0 && !by_size.empty()) {
    const auto next = by_size.lower_bound(std::min<uint64_t>(bytes, by_size.rbegin()->first));
    bytes -= std::min<uint64_t>(bytes, next->first);
    chosen.push_back(by_size.extract(next).mapped());
  }
  return chosen;
}

// To the host, or from there if the block is out.
CUresult MovableMemory::copy_through(const Block& block, CUdeviceptr on_gpu, CUstream stream) {
  for (const std::span<std::byte> extent : block.saved) {
    const auto on_host = reinterpret_cast<CUdeviceptr>(extent.data());
    const auto [to, from] = block.is_out ? std::pair(on_gpu, on_host) : std::pair(on_host, on_gpu);
    if (const CUresult failure = driver_.cuMemcpyAsync(to, from, extent.size(), stream))
      return failure;
    on_gpu += extent.size();
  }
  return CUDA_SUCCESS;
}

// What the driver won't let go of stays as it is, for `put_on_gpu` to use again.
void MovableMemory::take_off_gpu(Block& block) {
  bool is_mapped = false;
  for (auto& [address, view] : block.views) {
    view.is_mapped = view.is_mapped && driver_.cuMemUnmap(address, view.bytes) != CUDA_SUCCESS;
    is_mapped |= view.is_mapped;
  }
  if (block.physical && !is_mapped && !driver_.cuMemRelease(block.physical)) block.physical = 0;
}

CUresult MovableMemory::put_on_gpu(Block& block) {
  if (MemoryHandle made = 0; !block.physical) {
    if (const CUresult failure = driver_.cuMemCreate(&made, block.bytes, &block.kind, 0))
      return failure;
    block.physical = made;
  }
  for (auto& [address, view] : block.views) {
    CUresult result = CUDA_SUCCESS;
    if (!view.is_mapped)
      result = driver_.cuMemMap(address, view.bytes, view.offset, block.physical, 0);
    view.is_mapped = !result;
    if (!result && !view.access.empty())
      result = driver_.cuMemSetAccess(address, view.bytes, view.access.data(), view.access.size());
    if (result) return result;
  }
  return CUDA_SUCCESS;
}

CUresult MovableMemory::copy(const Block& block, CUstream stream) {
  if (const CUdeviceptr view = block.find_window()) return copy_through(block, view, stream);
  // The program has yet to map it, or has unmapped it for a while.
  const CUmemAccessDesc access{block.kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUdeviceptr window = 0;
  if (const CUresult failure = driver_.cuMemAddressReserve(&window, block.bytes, 0, 0, 0))
    return failure;
  CUresult result = driver_.cuMemMap(window, block.bytes, 0, block.physical, 0);
  if (!result) result = driver_.cuMemSetAccess(window, block.bytes, &access, 1);
  if (!result) result = copy_through(block, window, stream);
  const CUresult finished = driver_.cuStreamSynchronize(stream);
  driver_.cuMemUnmap(window, block.bytes);
  driver_.cuMemAddressFree(window, block.bytes);
  return result ? result : finished;
}

CUresult MovableMemory::evict(CUdevice device, uint64_t bytes, HostStore& store, CUstream stream,
                              const std::function<bool(uint64_t)>& make_room,
                              const std::function<void()>& on_progress) {
  const std::lock_guard lock(mutex_);
  known_totals_.clear();
  const std::vector<Block*> chosen = choose(device, bytes);
  uint64_t unsaved = 0;
  for (const Block* block : chosen) unsaved += block->saved.empty() ? block->bytes : 0;
  if (!make_room(unsaved)) return CUDA_ERROR_OUT_OF_MEMORY;

  for (auto first = chosen.begin(), next = first; first != chosen.end(); first = next) {
    CUresult result = CUDA_SUCCESS;
    for (uint64_t batch = 0; next != chosen.end() && batch < kBatchSize && !result; ++next) {
      Block& block = **next;
      if (block.saved.empty()) block.saved = store.take(block.bytes);
      result = copy(block, stream);
      batch += block.bytes;
    }
    const CUresult finished = driver_.cuStreamSynchronize(stream);
    if (result || finished) return result ? result : finished;
    for (Block* block : std::span(first, next)) {
      block->is_out = true;
      take_off_gpu(*block);
    }
    on_progress();
  }
  return CUDA_SUCCESS;
}

CUresult MovableMemory::restore(CUdevice device, CUstream stream,
                                const std::function<void()>& on_progress) {
  const std::lock_guard lock(mutex_);
  known_totals_.clear();
  std::vector<Block*> copied;
  CUresult result = CUDA_SUCCESS;
  for (const auto& [handle, block] : blocks_) {
    if (block->kind.location.id != device || !block->is_out) continue;
    result = put_on_gpu(*block);
    if (!result) result = copy(*block, stream);
    if (result) break;
    copied.push_back(block.get());
    on_progress();
  }
  const CUresult finished = driver_.cuStreamSynchronize(stream);
  for (Block* block : copied) block->is_out = finished != CUDA_SUCCESS;
  for (const auto& [handle, block] : blocks_) {
    if (block->is_out) take_off_gpu(*block);
  }
  return result ? result : finished;
}

void MovableMemory::forget_saved() {
  const std::lock_guard lock(mutex_);
  for (const auto& [handle, block] : blocks_) block->saved.clear();
}

}  // namespace sluice::share
