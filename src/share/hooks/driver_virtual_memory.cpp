// Handles, mappings and addresses. Those of movable memory are Sluice's own, and must behave as the
// driver's do.

#include "share/hooks/allocation.h"

namespace sluice::share {
namespace {

constexpr auto create_physical = [](auto next, MemoryHandle* handle, size_t bytes,
                                    const CUmemAllocationProp* kind, unsigned long long flags) {
  if (!handle || !kind || kind->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
    return next(handle, bytes, kind, flags);
  Client* client = own_client(kind->location.id);
  const bool is_movable =
      !flags && !kind->allocFlags.usage && is_to_be_movable(client, next.caller);
  return charge(client, bytes, [&](Allocation& made, size_t&) {
    const CUresult result = is_movable ? memory()->movable.create(*handle, bytes, *kind)
                                       : next(handle, bytes, kind, flags);
    if (result == CUDA_SUCCESS) made = {Allocation::kHandle, *handle};
    return result;
  });
};

constexpr auto retain_physical = [](auto next, MemoryHandle* handle, void* address) {
  const auto own = memory() && handle
                       ? memory()->movable.retain(reinterpret_cast<CUdeviceptr>(address))
                       : std::nullopt;
  if (own) *handle = *own;
  const CUresult result = own ? CUDA_SUCCESS : next(handle, address);
  if (result == CUDA_SUCCESS)
    update_ledger(&Ledger::retain, Allocation{Allocation::kHandle, *handle});
  return result;
};

constexpr auto release_physical = [](auto next, MemoryHandle handle) {
  update_ledger(&Ledger::release, Allocation{Allocation::kHandle, handle});
  return may_block(
      [&] { return memory() && memory()->movable.release(handle) ? CUDA_SUCCESS : next(handle); });
};

constexpr auto map_physical = [](auto next, CUdeviceptr address, size_t bytes, size_t offset,
                                 MemoryHandle handle, unsigned long long flags) {
  const CUresult result = while_resident([&] {
    const auto own =
        memory() ? memory()->movable.map(address, bytes, offset, handle) : std::nullopt;
    return own ? *own : next(address, bytes, offset, handle, flags);
  });
  if (result == CUDA_SUCCESS)
    update_ledger(&Ledger::map, address, Allocation{Allocation::kHandle, handle});
  return result;
};

constexpr auto unmap_physical = [](auto next, CUdeviceptr address, size_t bytes) {
  update_ledger(&Ledger::unmap, address, bytes);
  return may_block([&] {
    const auto own = memory() ? memory()->movable.unmap(address, bytes) : std::nullopt;
    return own ? *own : next(address, bytes);
  });
};

constexpr auto set_access = [](auto next, CUdeviceptr address, size_t bytes,
                               const CUmemAccessDesc* access, size_t count) {
  const auto grant = [&] {
    const CUresult result = next(address, bytes, access, count);
    if (!result && memory()) memory()->movable.note_access(address, bytes, {access, count});
    return result;
  };
  return with_room([&] { return while_resident(grant); });
};

constexpr auto describe_physical = [](auto next, CUmemAllocationProp* kind, MemoryHandle handle) {
  return while_resident(
      [&] { return next(kind, memory() ? memory()->movable.physical(handle) : handle); });
};

// For a call that hands memory to another process or device. The template argument is the position
// of its handle.
template <size_t kHandle>
constexpr auto share_handle = [](auto next, auto... args) {
  return while_resident([&] {
    std::tuple all(args...);
    if (memory()) std::get<kHandle>(all) = memory()->movable.fix(std::get<kHandle>(all));
    return std::apply(next, all);
  });
};

// Likewise, with the position of its address, which a size follows.
template <size_t kAddress>
constexpr auto share_range = [](auto next, auto... args) {
  return while_resident([&] {
    const std::tuple all(args...);
    if (memory()) memory()->movable.fix(std::get<kAddress>(all), std::get<kAddress + 1>(all));
    return next(args...);
  });
};

// Programs set one before they give memory to a network card.
constexpr auto set_pointer_attribute = [](auto next, const void* value, CUpointer_attribute which,
                                          CUdeviceptr address) {
  return while_resident([&] {
    const auto range = memory() ? memory()->allocator.find(address) : std::nullopt;
    if (range) memory()->movable.fix(range->start, range->reserved);
    return next(value, which, address);
  });
};

constexpr auto share_legacy = [](auto next, CUipcMemHandle* handle, CUdeviceptr address) {
  return while_resident([&] {
    const auto own = memory() && handle ? memory()->ipc.share(*handle, address) : std::nullopt;
    return own ? *own : next(handle, address);
  });
};

constexpr auto open_legacy = [](auto next, CUdeviceptr* pointer, CUipcMemHandle handle,
                                unsigned flags) {
  const auto own = memory() && pointer ? memory()->ipc.open(*pointer, handle) : std::nullopt;
  return own ? *own : next(pointer, handle, flags);
};

constexpr auto close_legacy = [](auto next, CUdeviceptr pointer) {
  const auto own = memory() ? memory()->ipc.close(pointer) : std::nullopt;
  return own ? *own : next(pointer);
};

constexpr auto address_range = [](auto next, CUdeviceptr* start, size_t* bytes,
                                  CUdeviceptr address) {
  const auto range = memory() ? memory()->allocator.find(address) : std::nullopt;
  if (!range) return resident(next, start, bytes, address);
  if (start) *start = range->start;
  if (bytes) *bytes = range->bytes;
  return CUDA_SUCCESS;
};

// False if the driver's answer is right as it is.
bool answer_for_allocator(CUpointer_attribute which, void* value, CUdeviceptr address) {
  const auto range = memory() && value ? memory()->allocator.find(address) : std::nullopt;
  if (!range) return false;
  const auto give = [&](auto answer) {
    return *static_cast<decltype(answer)*>(value) = answer, true;
  };
  switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return give(range->context);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return give(range->start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return give(range->bytes);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: return give(true);
    default: return false;
  }
}

constexpr auto pointer_attribute = [](auto next, void* value, CUpointer_attribute which,
                                      CUdeviceptr address) {
  const CUresult result = resident(next, value, which, address);
  return answer_for_allocator(which, value, address) ? CUDA_SUCCESS : result;
};

constexpr auto pointer_attributes = [](auto next, unsigned count, CUpointer_attribute* which,
                                       void** values, CUdeviceptr address) {
  const CUresult result = resident(next, count, which, values, address);
  for (unsigned i = 0; i < count && !result; ++i)
    answer_for_allocator(which[i], values[i], address);
  return result;
};

// The driver's switch covers only its own allocations.
template <bool kIsAllowed>
constexpr auto switch_peer_access = [](auto next, CUcontext owner, auto... flags) {
  return while_resident([&] {
    const CUresult result = next(owner, flags...);
    CUdevice device = 0;
    if (result || !memory() || driver().cuCtxGetDevice(&device)) return result;
    return memory()->allocator.set_peer_access(device, owner, kIsAllowed);
  });
};

}  // namespace

SLUICE_HOOK(cuMemCreate, create_physical);
SLUICE_HOOK(cuMemRetainAllocationHandle, retain_physical);
SLUICE_HOOK(cuMemRelease, release_physical);
SLUICE_HOOK(cuMemMap, map_physical);
SLUICE_HOOK(cuMemUnmap, unmap_physical);
SLUICE_HOOK(cuMemSetAccess, set_access);
SLUICE_HOOK(cuMemGetAccess, resident);
SLUICE_HOOK(cuMemGetAllocationPropertiesFromHandle, describe_physical);

SLUICE_HOOK(cuMemExportToShareableHandle, share_handle<1>);
SLUICE_HOOK(cuMulticastBindMem, share_handle<2>);
SLUICE_HOOK(cuMemGetHandleForAddressRange, share_range<1>);
SLUICE_HOOK(cuMulticastBindAddr, share_range<2>);
SLUICE_HOOK(cuPointerSetAttribute, set_pointer_attribute);
SLUICE_HOOK(cuIpcGetMemHandle, share_legacy);
SLUICE_HOOK(cuIpcOpenMemHandle_v2, open_legacy);
SLUICE_HOOK_AS(cuIpcOpenMemHandle, CUresult(CUdeviceptr*, CUipcMemHandle, unsigned), open_legacy);
SLUICE_HOOK(cuIpcCloseMemHandle, close_legacy);

SLUICE_HOOK(cuMemGetAddressRange_v2, address_range);
SLUICE_HOOK(cuPointerGetAttribute, pointer_attribute);
SLUICE_HOOK(cuPointerGetAttributes, pointer_attributes);
SLUICE_HOOK(cuCtxEnablePeerAccess, switch_peer_access<true>);
SLUICE_HOOK(cuCtxDisablePeerAccess, switch_peer_access<false>);
SLUICE_HOOK(cuTensorMapEncodeTiled, resident);
SLUICE_HOOK(cuTensorMapEncodeIm2col, resident);
SLUICE_HOOK(cuTexObjectCreate, resident);

}  // namespace sluice::share
