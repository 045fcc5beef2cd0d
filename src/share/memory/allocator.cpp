#include "share/memory/allocator.h"

#include "support/rounding.h"

namespace sluice::share {
namespace {

constexpr size_t kChunkSize = 256 << 20;  // So that a part of a large allocation can move.

CUmemAllocationProp kind_on(const Driver& driver, CUdevice device) {
  const auto has = [&](CUdevice_attribute ability) {
    int value = 0;
    return !driver.cuDeviceGetAttribute(&value, ability, device) && value != 0;
  };
  CUmemAllocationProp kind{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                           .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  // What cuMemAlloc's memory is good for as well.
  if (has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
    kind.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  kind.allocFlags.gpuDirectRDMACapable =
      has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  return kind;
}

}  // namespace

CUresult Allocator::allocate(CUdeviceptr& pointer, size_t bytes, CUdevice device) {
  release_freed();
  const CUmemAllocationProp kind = kind_on(driver_, device);
  size_t page = 0, free = 0, total = 0;
  CUresult result =
      driver_.cuMemGetAllocationGranularity(&page, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  if (result) return result;
  // A try that is bound to fail would take all the free memory for a moment.
  if (bytes > kChunkSize && !driver_.cuMemGetInfo(&free, &total) && bytes > free)
    return CUDA_ERROR_OUT_OF_MEMORY;

  const auto reserved =
      static_cast<size_t>(round_up(static_cast<int64_t>(bytes), static_cast<int64_t>(page)));
  Range range{0, bytes, reserved, driver_.current_context(), device};
  result = driver_.cuMemAddressReserve(&range.start, reserved, 0, 0, 0);
  if (result) return result;
  size_t mapped = 0;
  while (mapped < reserved && !result) {
    const size_t chunk = std::min(kChunkSize, reserved - mapped);
    MemoryHandle handle = 0;
    result = movable_.create(handle, chunk, kind);
    if (result) break;
    result = movable_.map(range.start + mapped, chunk, 0, handle).value_or(CUDA_ERROR_UNKNOWN);
    movable_.release(handle);
    if (!result) mapped += chunk;
  }

  const std::lock_guard lock(mutex_);
  if (!result) result = grant(range, device);
  for (const CUdevice peer : peers_[range.context]) result = result ? result : grant(range, peer);
  if (result) return release(range, mapped), result;
  ranges_[pointer = range.start] = range;
  return CUDA_SUCCESS;
}

CUresult Allocator::grant(const Range& range, CUdevice device, bool is_allowed) {
  const CUmemAccessDesc access{
      {CU_MEM_LOCATION_TYPE_DEVICE, device},
      is_allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE};
  const CUresult result = driver_.cuMemSetAccess(range.start, range.reserved, &access, 1);
  if (!result) movable_.note_access(range.start, range.reserved, {&access, 1});
  return result;
}

void Allocator::release(const Range& range, size_t mapped) {
  if (mapped == 0 || movable_.unmap(range.start, mapped) == CUDA_SUCCESS)
    driver_.cuMemAddressFree(range.start, range.reserved);
}

bool Allocator::free(CUdeviceptr pointer) {
  if (const std::lock_guard lock(mutex_); ranges_.contains(pointer)) {
    freed_.push_back(ranges_.extract(pointer).mapped());
  } else {
    return false;
  }
  release_freed();
  return true;
}

// Waiting for a context would break a capture in it, so what is freed during one stays for a while.
void Allocator::release_freed() {
  if (environment_.captures > 0) return;
  for (const Range& range : with_lock(mutex_, [&] { return std::exchange(freed_, {}); })) {
    const DriverScope scope(driver_, range.context);
    driver_.cuCtxSynchronize();
    release(range, range.reserved);
  }
}

void Allocator::free_all(CUcontext gone) {
  const std::lock_guard lock(mutex_);
  const auto release_if_gone = [&](const Range& range) {
    if (range.context == gone) release(range, range.reserved);
    return range.context == gone;
  };
  std::erase_if(ranges_, [&](const auto& entry) { return release_if_gone(entry.second); });
  std::erase_if(freed_, release_if_gone);
  peers_.erase(gone);
}

std::optional<Allocator::Range> Allocator::find(CUdeviceptr address) {
  const std::lock_guard lock(mutex_);
  const auto found = ranges_.lower_bound(address);
  if (found == ranges_.end() || address - found->first >= found->second.reserved)
    return std::nullopt;
  return found->second;
}

CUresult Allocator::set_peer_access(CUdevice device, CUcontext owner, bool is_allowed) {
  const std::lock_guard lock(mutex_);
  if (is_allowed) peers_[owner].insert(device);
  if (!is_allowed) peers_[owner].erase(device);
  for (const auto& [start, range] : ranges_) {
    if (range.context != owner || range.device == device) continue;
    if (const CUresult failure = grant(range, device, is_allowed)) return failure;
  }
  return CUDA_SUCCESS;
}

}  // namespace sluice::share
