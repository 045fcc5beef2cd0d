// Allocating and freeing.

#include "share/hooks/hook.h"
#include "share/memory/ledger.h"

namespace sluice::share {
namespace {

void update_ledger(auto change, auto... args) {
  attempt([&](Process&) { std::invoke(change, immortal<Ledger>(), args...); });
}

CUresult charge(Client* client, size_t bytes, bool is_pooled, const Ledger::Allocate& allocate) {
  Allocation unused{};
  return client ? immortal<Ledger>().charge(*client, bytes, is_pooled, allocate)
                : allocate(unused, bytes);
}

constexpr auto allocate_pointer = [](auto next, CUdeviceptr* pointer, size_t bytes, auto... rest) {
  constexpr bool kIsPooled = (std::is_same_v<decltype(rest), CUstream> || ...);
  CUstream stream = next.redirect(rest...);
  if (kIsPooled && this_thread.dry_run && driver().is_capturing(stream)) {
    this_thread.dry_run->allocates = true;
    *pointer = DryRun::kPretendAddress;
    return CUDA_SUCCESS;
  }
  return charge(own_client(), bytes, kIsPooled, [&](Allocation& made, size_t&) {
    const CUresult result = next(pointer, bytes, rest...);
    if (result == CUDA_SUCCESS) made = {Allocation::kPointer, *pointer};
    return result;
  });
};

constexpr auto allocate_pitched = [](auto next, CUdeviceptr* pointer, size_t* pitch, size_t width,
                                     size_t height, unsigned element_size) {
  return charge(own_client(), width * height, false, [&](Allocation& made, size_t& bytes) {
    const CUresult result = next(pointer, pitch, width, height, element_size);
    if (result != CUDA_SUCCESS) return result;
    made = {Allocation::kPointer, *pointer};
    bytes = *pitch * height;
    return result;
  });
};

// The books change first: once the driver has the address back, another thread may be given it.
constexpr auto free_plain = [](auto next, CUdeviceptr pointer) {
  update_ledger(&Ledger::release, Allocation{Allocation::kPointer, pointer});
  return may_block(next, pointer);
};

constexpr auto free_async = [](auto next, CUdeviceptr pointer, CUstream stream) {
  if (this_thread.dry_run && pointer == DryRun::kPretendAddress) return CUDA_SUCCESS;
  update_ledger(&Ledger::release, Allocation{Allocation::kPointer, pointer});
  return next(pointer, next.stream(stream));
};

using MemoryHandle = CUmemGenericAllocationHandle;

constexpr auto create_physical = [](auto next, MemoryHandle* handle, size_t bytes,
                                    const CUmemAllocationProp* kind, unsigned long long flags) {
  if (!kind || kind->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return next(handle, bytes, kind, flags);
  }
  return charge(own_client(kind->location.id), bytes, false, [&](Allocation& made, size_t&) {
    const CUresult result = next(handle, bytes, kind, flags);
    if (result == CUDA_SUCCESS) made = {Allocation::kHandle, *handle};
    return result;
  });
};

constexpr auto retain_physical = [](auto next, MemoryHandle* handle, void* address) {
  const CUresult result = next(handle, address);
  if (result == CUDA_SUCCESS)
    update_ledger(&Ledger::retain, Allocation{Allocation::kHandle, *handle});
  return result;
};

constexpr auto release_physical = [](auto next, MemoryHandle handle) {
  update_ledger(&Ledger::release, Allocation{Allocation::kHandle, handle});
  return may_block(next, handle);
};

constexpr auto map_physical = [](auto next, CUdeviceptr address, size_t bytes, size_t offset,
                                 MemoryHandle handle, unsigned long long flags) {
  const CUresult result = next(address, bytes, offset, handle, flags);
  if (result == CUDA_SUCCESS)
    update_ledger(&Ledger::map, address, Allocation{Allocation::kHandle, handle});
  return result;
};

constexpr auto unmap_physical = [](auto next, CUdeviceptr address, size_t bytes) {
  update_ledger(&Ledger::unmap, address, bytes);
  return may_block(next, address, bytes);
};

constexpr auto memory_info = [](auto next, size_t* free, size_t* total) {
  const CUresult result = next(free, total);
  if (const Client* client = result ? nullptr : own_client()) apply_cap(*client, free, total);
  return result;
};

}  // namespace

SLUICE_HOOK(cuMemAlloc_v2, allocate_pointer);
SLUICE_HOOK(cuMemAllocManaged, allocate_pointer);
SLUICE_HOOK(cuMemAllocPitch_v2, allocate_pitched);
SLUICE_HOOK(cuMemFree_v2, free_plain);
SLUICE_HOOK(cuMemGetInfo_v2, memory_info);

SLUICE_HOOK_BOTH(cuMemAllocAsync, _ptsz, allocate_pointer);
SLUICE_HOOK_BOTH(cuMemAllocFromPoolAsync, _ptsz, allocate_pointer);
SLUICE_HOOK_BOTH(cuMemFreeAsync, _ptsz, free_async);

SLUICE_HOOK(cuMemCreate, create_physical);
SLUICE_HOOK(cuMemRetainAllocationHandle, retain_physical);
SLUICE_HOOK(cuMemRelease, release_physical);
SLUICE_HOOK(cuMemMap, map_physical);
SLUICE_HOOK(cuMemUnmap, unmap_physical);

SLUICE_HOOK(cuMemHostAlloc, may_block);
SLUICE_HOOK(cuMemAllocHost_v2, may_block);
SLUICE_HOOK(cuMemFreeHost, may_block);
SLUICE_HOOK(cuMemHostRegister_v2, may_block);
SLUICE_HOOK(cuMemHostUnregister, may_block);

}  // namespace sluice::share
