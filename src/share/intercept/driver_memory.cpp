// Allocating, freeing and loading modules.

#include "share/engine/ledger.h"
#include "share/intercept/hook.h"

namespace sluice::share {
namespace {

constexpr auto may_block = [](auto next, auto... args) {
  Client* client = nullptr;
  attempt([&](Process& process) { client = process.own_client(); });
  const Blocked blocked(client);
  return next(args...);
};

template <class Allocate>
CUresult allocate_pointer(Request request, const CUdeviceptr* pointer, Allocate allocate) {
  return allocate_within_cap(request, [&](Allocation& made, size_t&) {
    const CUresult result = allocate();
    if (result == CUDA_SUCCESS) made = {Allocation::kPointer, *pointer};
    return result;
  });
}

constexpr auto allocate_plain = [](auto next, CUdeviceptr* pointer, size_t bytes, auto... flags) {
  return allocate_pointer({bytes}, pointer, [&] { return next(pointer, bytes, flags...); });
};

constexpr auto allocate_pitched = [](auto next, CUdeviceptr* pointer, size_t* pitch, size_t width,
                                     size_t height, unsigned element_size) {
  return allocate_within_cap({width * height}, [&](Allocation& made, size_t& bytes) {
    const CUresult result = next(pointer, pitch, width, height, element_size);
    if (result != CUDA_SUCCESS) return result;
    made = {Allocation::kPointer, *pointer};
    bytes = *pitch * height;
    return result;
  });
};

constexpr auto allocate_async = [](auto next, CUdeviceptr* pointer, size_t bytes, CUstream stream) {
  return allocate_pointer({.bytes = bytes, .is_pooled = true}, pointer,
                          [&] { return next(pointer, bytes, next.stream(stream)); });
};

constexpr auto allocate_from_pool = [](auto next, CUdeviceptr* pointer, size_t bytes,
                                       CUmemoryPool pool, CUstream stream) {
  return allocate_pointer({.bytes = bytes, .is_pooled = true}, pointer,
                          [&] { return next(pointer, bytes, pool, next.stream(stream)); });
};

// The books change first: once the driver has the address back, another thread may be given it.
constexpr auto free_plain = [](auto next, CUdeviceptr pointer) {
  note_freed({Allocation::kPointer, pointer});
  return may_block(next, pointer);
};

constexpr auto free_async = [](auto next, CUdeviceptr pointer, CUstream stream) {
  note_freed({Allocation::kPointer, pointer});
  return next(pointer, next.stream(stream));
};

using MemoryHandle = CUmemGenericAllocationHandle;

constexpr auto create_physical = [](auto next, MemoryHandle* handle, size_t bytes,
                                    const CUmemAllocationProp* kind, unsigned long long flags) {
  if (!kind || kind->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return next(handle, bytes, kind, flags);
  }
  return allocate_within_cap({bytes, kind->location.id}, [&](Allocation& made, size_t&) {
    const CUresult result = next(handle, bytes, kind, flags);
    if (result == CUDA_SUCCESS) made = {Allocation::kHandle, *handle};
    return result;
  });
};

constexpr auto retain_physical = [](auto next, MemoryHandle* handle, void* address) {
  const CUresult result = next(handle, address);
  if (result == CUDA_SUCCESS) note_retained({Allocation::kHandle, *handle});
  return result;
};

constexpr auto release_physical = [](auto next, MemoryHandle handle) {
  note_freed({Allocation::kHandle, handle});
  return may_block(next, handle);
};

constexpr auto map_physical = [](auto next, CUdeviceptr address, size_t bytes, size_t offset,
                                 MemoryHandle handle, unsigned long long flags) {
  const CUresult result = next(address, bytes, offset, handle, flags);
  if (result == CUDA_SUCCESS) note_mapped(address, {Allocation::kHandle, handle});
  return result;
};

constexpr auto unmap_physical = [](auto next, CUdeviceptr address, size_t bytes) {
  note_unmapped(address, bytes);
  return may_block(next, address, bytes);
};

constexpr auto memory_info = [](auto next, size_t* free, size_t* total) {
  const CUresult result = next(free, total);
  if (result == CUDA_SUCCESS) apply_cap(free, total);
  return result;
};

}  // namespace

SLUICE_HOOK(cuMemAlloc_v2, allocate_plain);
SLUICE_HOOK(cuMemAllocManaged, allocate_plain);
SLUICE_HOOK(cuMemAllocPitch_v2, allocate_pitched);
SLUICE_HOOK(cuMemFree_v2, free_plain);
SLUICE_HOOK(cuMemGetInfo_v2, memory_info);

SLUICE_HOOK_BOTH(cuMemAllocAsync, _ptsz, allocate_async);
SLUICE_HOOK_BOTH(cuMemAllocFromPoolAsync, _ptsz, allocate_from_pool);
SLUICE_HOOK_BOTH(cuMemFreeAsync, _ptsz, free_async);

SLUICE_HOOK(cuMemCreate, create_physical);
SLUICE_HOOK(cuMemRetainAllocationHandle, retain_physical);
SLUICE_HOOK(cuMemRelease, release_physical);
SLUICE_HOOK(cuMemMap, map_physical);
SLUICE_HOOK(cuMemUnmap, unmap_physical);

SLUICE_HOOK(cuMemHostAlloc, may_block);
SLUICE_HOOK(cuMemAllocHost_v2, may_block);
SLUICE_HOOK(cuMemFreeHost, may_block);
SLUICE_HOOK(cuModuleLoad, may_block);
SLUICE_HOOK(cuModuleLoadData, may_block);
SLUICE_HOOK(cuModuleLoadDataEx, may_block);
SLUICE_HOOK(cuModuleLoadFatBinary, may_block);
SLUICE_HOOK(cuModuleGetFunction, may_block);
SLUICE_HOOK(cuModuleUnload, may_block);

}  // namespace sluice::share
