// Allocating and freeing, and questions about memory.

#include "share/hooks/allocation.h"

namespace sluice::share {
namespace {

constexpr auto allocate_fixed = [](auto next, CUdeviceptr* pointer, size_t bytes, auto... rest) {
  return charge(own_client(), bytes, [&](Allocation& made, size_t&) {
    const CUresult result = next(pointer, bytes, rest...);
    if (result == CUDA_SUCCESS) made = {Allocation::kPointer, *pointer};
    return result;
  });
};

constexpr auto allocate_plain = [](auto next, CUdeviceptr* pointer, size_t bytes) {
  Client* client = own_client();
  if (!pointer || bytes < Allocator::kLeastSize || !is_to_be_movable(client, next.caller))
    return allocate_fixed(next, pointer, bytes);
  return charge(client, bytes, [&](Allocation& made, size_t&) {
    CUresult result = memory()->allocator.allocate(*pointer, bytes, client->gpu.device);
    if (result == CUDA_ERROR_NOT_SUPPORTED) result = next(pointer, bytes);
    if (result == CUDA_SUCCESS) made = {Allocation::kPointer, *pointer};
    return result;
  });
};

constexpr auto allocate_pitched = [](auto next, CUdeviceptr* pointer, size_t* pitch, size_t width,
                                     size_t height, unsigned element_size) {
  return charge(own_client(), width * height, [&](Allocation& made, size_t& bytes) {
    const CUresult result = next(pointer, pitch, width, height, element_size);
    if (result != CUDA_SUCCESS) return result;
    made = {Allocation::kPointer, *pointer};
    bytes = *pitch * height;
    return result;
  });
};

// The books change first: once the driver has the address back, another thread may be given it.
// True if the memory was the allocator's, and so has been freed too.
bool free_own(CUdeviceptr pointer) {
  update_ledger(&Ledger::release, Allocation{Allocation::kPointer, pointer});
  Memory* own = memory();
  if (!own || !own->allocator.find(pointer)) return false;
  own->ipc.withdraw(pointer);
  return may_block([&] { return own->allocator.free(pointer); });
}

constexpr auto free_plain = [](auto next, CUdeviceptr pointer) {
  return free_own(pointer) ? CUDA_SUCCESS : may_block(next, pointer);
};

// `pool` is the one that the program named, if any.
CUresult allocate_in_order(CUdeviceptr* pointer, size_t bytes, CUmemoryPool pool, CUstream stream,
                           const auto& call) {
  if (!memory()) return call();
  // A graph's allocations are charged when it is launched.
  if (driver().is_capturing(stream)) {
    if (!this_thread.dry_run) return call();
    this_thread.dry_run->allocates = true;
    *pointer = DryRun::kPretendAddress;
    return CUDA_SUCCESS;
  }
  const std::optional<CUmemLocation> place = pool ? memory()->pools.location(pool) : std::nullopt;
  if (place && place->type != CU_MEM_LOCATION_TYPE_DEVICE) return call();
  Client* client = place ? own_client(place->id) : own_client();
  if (client && !pool) driver().cuDeviceGetMemPool(&pool, client->gpu.device);
  const auto allocate = [&](Allocation& made, size_t&) {
    const CUresult result = call();
    if (result == CUDA_SUCCESS) made = {Allocation::kPointer, *pointer};
    return result;
  };
  return charge(client, bytes, allocate, pool, stream);
}

constexpr auto allocate_async = [](auto next, CUdeviceptr* pointer, size_t bytes, CUstream stream) {
  stream = next.stream(stream);
  return allocate_in_order(pointer, bytes, nullptr, stream,
                           [&] { return next(pointer, bytes, stream); });
};

constexpr auto allocate_from_pool = [](auto next, CUdeviceptr* pointer, size_t bytes,
                                       CUmemoryPool pool, CUstream stream) {
  stream = next.stream(stream);
  return allocate_in_order(pointer, bytes, pool, stream,
                           [&] { return next(pointer, bytes, pool, stream); });
};

constexpr auto free_async = [](auto next, CUdeviceptr pointer, CUstream stream) {
  if (this_thread.dry_run && pointer == DryRun::kPretendAddress) return CUDA_SUCCESS;
  return free_own(pointer) ? CUDA_SUCCESS : next(pointer, next.stream(stream));
};

constexpr auto create_pool = [](auto next, CUmemoryPool* pool, const CUmemPoolProps* properties) {
  const CUresult result = next(pool, properties);
  if (Memory* own = result ? nullptr : memory()) own->pools.locate(*pool, properties->location);
  return result;
};

constexpr auto find_pool = [](auto next, CUmemoryPool* pool, CUmemLocation* location, auto type) {
  const CUresult result = next(pool, location, type);
  if (Memory* own = result ? nullptr : memory()) own->pools.locate(*pool, *location);
  return result;
};

constexpr auto destroy_pool = [](auto next, CUmemoryPool pool) {
  if (Memory* own = pool ? memory() : nullptr) own->pools.forget(pool);
  return next(pool);
};

// The driver doesn't say how large an array is, so this leaves out its padding. Formats that aren't
// plain count as four bytes a channel.
template <class Descriptor>
size_t array_size(const Descriptor& array, unsigned levels = 1) {
  const CUarray_format format = array.Format;
  const bool is_byte = format == CU_AD_FORMAT_UNSIGNED_INT8 || format == CU_AD_FORMAT_SIGNED_INT8;
  const bool is_short = format == CU_AD_FORMAT_UNSIGNED_INT16 ||
                        format == CU_AD_FORMAT_SIGNED_INT16 || format == CU_AD_FORMAT_HALF;
  size_t depth = 1;
  bool has_layers = false;
  if constexpr (requires { array.Depth; }) {
    if (array.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) return 0;
    depth = array.Depth;
    has_layers = array.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
  }
  size_t elements = 0;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 32U); ++level) {
    const auto shrunk = [&](size_t size) { return std::max<size_t>(size >> level, 1); };
    elements += shrunk(array.Width) * shrunk(array.Height) * (has_layers ? depth : shrunk(depth));
  }
  return elements * array.NumChannels * (is_byte ? 1 : is_short ? 2 : 4);
}

constexpr auto create_array = [](auto next, auto* array, const auto* descriptor, auto... levels) {
  if (!descriptor) return next(array, descriptor, levels...);
  return charge(own_client(), array_size(*descriptor, levels...), [&](Allocation& made, size_t&) {
    const CUresult result = next(array, descriptor, levels...);
    if (result == CUDA_SUCCESS) made = {Allocation::kArray, reinterpret_cast<uint64_t>(*array)};
    return result;
  });
};

constexpr auto destroy_array = [](auto next, auto array) {
  update_ledger(&Ledger::release,
                Allocation{Allocation::kArray, reinterpret_cast<uint64_t>(array)});
  return may_block(next, array);
};

constexpr auto memory_info = [](auto next, size_t* free, size_t* total) {
  size_t free_bytes = 0, total_bytes = 0;
  if (const CUresult failure = next(&free_bytes, &total_bytes)) return failure;
  if (Client* client = own_client()) memory()->ledger.correct(*client, free_bytes, total_bytes);
  if (free) *free = free_bytes;
  if (total) *total = total_bytes;
  return CUDA_SUCCESS;
};

// The runtime takes a device's properties from this.
constexpr auto total_memory = [](auto next, size_t* total, CUdevice device) {
  const CUresult result = next(total, device);
  const uint64_t cap = attempt([](Process& process) { return process.settings.memory_cap; });
  if (!result && cap) *total = std::min<uint64_t>(*total, cap);
  return result;
};

}  // namespace

SLUICE_HOOK(cuMemAlloc_v2, allocate_plain);
SLUICE_HOOK(cuMemAllocManaged, allocate_fixed);
SLUICE_HOOK(cuMemAllocPitch_v2, allocate_pitched);
SLUICE_HOOK(cuMemFree_v2, free_plain);
SLUICE_HOOK(cuMemGetInfo_v2, memory_info);
SLUICE_HOOK(cuDeviceTotalMem_v2, total_memory);

SLUICE_HOOK_BOTH(cuMemAllocAsync, _ptsz, allocate_async);
SLUICE_HOOK_BOTH(cuMemAllocFromPoolAsync, _ptsz, allocate_from_pool);
SLUICE_HOOK_BOTH(cuMemFreeAsync, _ptsz, free_async);
SLUICE_HOOK(cuMemPoolCreate, create_pool);
SLUICE_HOOK(cuMemGetDefaultMemPool, find_pool);
SLUICE_HOOK(cuMemGetMemPool, find_pool);
SLUICE_HOOK(cuMemPoolDestroy, destroy_pool);

SLUICE_HOOK(cuArrayCreate_v2, create_array);
SLUICE_HOOK(cuArray3DCreate_v2, create_array);
SLUICE_HOOK(cuMipmappedArrayCreate, create_array);
SLUICE_HOOK(cuArrayDestroy, destroy_array);
SLUICE_HOOK(cuMipmappedArrayDestroy, destroy_array);

SLUICE_HOOK(cuMemHostAlloc, may_block);
SLUICE_HOOK(cuMemAllocHost_v2, may_block);
SLUICE_HOOK(cuMemFreeHost, may_block);
SLUICE_HOOK(cuMemHostRegister_v2, may_block);
SLUICE_HOOK(cuMemHostUnregister, may_block);

}  // namespace sluice::share
