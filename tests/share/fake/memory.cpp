// Device memory. It is the process's own, so it has real contents, and a kernel that touches an
// address that isn't mapped ends the process.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <random>

#include "fake.h"

struct CUmemPoolHandle_st {
  bool is_on_host = false;
  size_t reserved = 0, used = 0;
};

namespace {

constexpr size_t kGpuPage = 2 << 20;

// What the processes hold of the total. Each has a place in a file, which counts while it is
// locked, so the memory of one that is killed comes back.
class Usage {
 public:
  Usage() {
    const char* path = std::getenv("FAKE_CUDA_MEMORY");
    file_ = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (file_ < 0 || ftruncate(file_, kPlaces * sizeof(size_t)) != 0) return;
    places_ = static_cast<std::atomic<size_t>*>(
        mmap(nullptr, kPlaces * sizeof(size_t), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0));
    // The first lock finds a place, and the second has it count once it has been cleared.
    int place = 0;
    while (!set_lock(kPlaces + place)) ++place;
    *(own_ = places_ + place) = 0;
    set_lock(place);
  }

  size_t total() const { return total_; }
  size_t free() const { return total_ - std::min(total_, used()); }
  // Counted first and checked after, so that a stopped process holds no lock.
  bool take(size_t bytes) {
    if (bytes > free()) return false;
    *own_ += bytes;
    return used() <= total_ || (give(bytes), false);
  }
  void give(size_t bytes) { *own_ -= bytes; }

 private:
  static constexpr int kPlaces = 16;

  static struct flock byte(int index) { return {.l_type = F_WRLCK, .l_start = index, .l_len = 1}; }
  bool set_lock(int index) const {
    auto lock = byte(index);
    return fcntl(file_, F_SETLK, &lock) == 0;
  }
  size_t used() const {
    size_t used = *own_;
    for (int place = 0; places_ && place < kPlaces; ++place) {
      auto lock = byte(place);
      if (places_[place] > 0 && !fcntl(file_, F_GETLK, &lock) && lock.l_type != F_UNLCK)
        used += places_[place];
    }
    return used;
  }

  const char* told_ = std::getenv("FAKE_CUDA_TOTAL");
  const size_t total_ = (told_ ? std::strtoul(told_, nullptr, 10) : 16384) << 20;
  int file_ = -1;
  std::atomic<size_t> alone_ = 0;
  std::atomic<size_t>* places_ = nullptr;
  std::atomic<size_t>* own_ = &alone_;
};

struct Physical {
  ~Physical();

  int file;
  size_t charged;
  CUmemAllocationProp kind;
};

struct Mapped {
  size_t bytes;
  std::shared_ptr<Physical> physical;  // Null for cuMemAlloc's.
  CUmemoryPool pool = nullptr;
};

struct Memory {
  std::recursive_mutex mutex;
  Usage usage;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
  CUmemGenericAllocationHandle last_handle = 0;
  std::map<CUdeviceptr, Mapped> mapped;
  CUmemPoolHandle_st default_pool, graph_pool;
  bool has_context = false;
  const char* seed = std::getenv("FAKE_CUDA_FLAKY");
  std::minstd_rand luck{seed ? std::strtoul(seed, nullptr, 10) : 1};
  long faults = 0;
};

// The memory, for as long as this lives.
struct Locked {
  Memory* operator->() const { return &memory; }

  static Memory& instance() {
    static auto* const memory = new Memory;
    return *memory;
  }
  Memory& memory = instance();
  std::lock_guard<std::recursive_mutex> lock{memory.mutex};
};

Physical::~Physical() {
  close(file);
  Locked()->usage.give(charged);
}

bool is_unlucky() {
  const Locked memory;
  const bool fails = memory->seed && memory->luck() % 16 == 0;
  memory->faults += fails;
  return fails;
}

void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUdeviceptr reserve(size_t bytes, int protection, CUdeviceptr at = 0) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return reinterpret_cast<CUdeviceptr>(
      mmap(host(at), bytes, protection, kFlags | (at ? MAP_FIXED : 0), -1, 0));
}

bool grow(CUmemPoolHandle_st& pool, size_t bytes) {
  const Locked memory;
  const size_t more = std::max(pool.used + bytes, pool.reserved) - pool.reserved;
  if (!pool.is_on_host && !memory->usage.take(more)) return false;
  pool.reserved += more;
  pool.used += bytes;
  return true;
}

CUresult free_plain(CUdeviceptr pointer) {
  const Locked memory;
  const auto found = memory->mapped.find(pointer);
  if (found == memory->mapped.end() || found->second.physical) return CUDA_ERROR_INVALID_VALUE;
  const auto [bytes, unused, pool] = found->second;
  if (pool) pool->used -= bytes;
  if (!pool) memory->usage.give(bytes);
  memory->mapped.erase(found);
  munmap(host(pointer), bytes);
  return CUDA_SUCCESS;
}

CUmemGenericAllocationHandle new_handle(int file, size_t charged, const CUmemAllocationProp& kind) {
  const Locked memory;
  memory->handles[++memory->last_handle].reset(new Physical{file, charged, kind});
  return memory->last_handle;
}

}  // namespace

#define FAKE_MAY_FLAKE() \
  FAKE_MAY_FAIL();       \
  if (is_unlucky()) return CUDA_ERROR_UNKNOWN

long fake_faults() { return Locked()->faults; }

bool fake::charge_context() {
  const Locked memory;
  return memory->has_context =
             memory->has_context || !std::getenv("FAKE_CUDA_TOTAL") || memory->usage.take(1 << 20);
}

CUresult cuDeviceTotalMem(size_t* total, CUdevice) {
  return *total = Locked()->usage.total(), CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  if (!fake::current()) return CUDA_ERROR_INVALID_CONTEXT;
  *free = Locked()->usage.free();
  return cuDeviceTotalMem(total, 0);
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  const Locked memory;
  if (!memory->usage.take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  memory->mapped[*pointer = reserve(bytes, PROT_READ | PROT_WRITE)] = {bytes};
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
  fake::wait_for_all_processes();
  return pointer ? free_plain(pointer) : CUDA_SUCCESS;
}

CUresult cuArrayCreate(CUarray* array, const CUDA_ARRAY_DESCRIPTOR* sizes) {
  CUdeviceptr pointer = 0;
  const CUresult result = cuMemAlloc(&pointer, sizes->Width * sizes->Height * sizes->NumChannels);
  return *array = reinterpret_cast<CUarray>(pointer), result;
}
CUresult cuArrayDestroy(CUarray array) { return free_plain(reinterpret_cast<CUdeviceptr>(array)); }

// A pool keeps all that is freed, until it is trimmed.
CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice) {
  return *pool = &Locked()->default_pool, CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return *pool = new CUmemPoolHandle_st{properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE},
         CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute, void* value) {
  const Locked memory;
  return *static_cast<cuuint64_t*>(value) = pool->reserved, CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t) {
  const Locked memory;
  if (!pool->is_on_host) memory->usage.give(pool->reserved - pool->used);
  return pool->reserved = pool->used, CUDA_SUCCESS;
}

CUresult cuDeviceGetGraphMemAttribute(CUdevice, CUgraphMem_attribute, void* value) {
  return cuMemPoolGetAttribute(&Locked()->graph_pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, value);
}
CUresult cuDeviceGraphMemTrim(CUdevice) { return cuMemPoolTrimTo(&Locked()->graph_pool, 0); }

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  return *parameters = {.bytesize = node->bytes, .dptr = node->address}, CUDA_SUCCESS;
}
CUresult cuGraphMemFreeNodeGetParams(CUgraphNode node, CUdeviceptr* address) {
  return *address = node->address, CUDA_SUCCESS;
}

// In a graph, it takes memory of the graphs' pool each time that it runs, and gives it straight
// back.
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* pointer, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
  CUgraphNode_st node{.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC, .bytes = bytes};
  const bool is_captured = fake::resolve(stream)->capture;
  if (!is_captured && !grow(*pool, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *pointer = node.address = reserve(bytes, PROT_READ | PROT_WRITE);
  if (is_captured) {
    node.task.action = [bytes] {
      if (const Locked memory; grow(memory->graph_pool, bytes)) memory->graph_pool.used -= bytes;
    };
  } else {
    Locked()->mapped[*pointer] = {bytes, nullptr, pool};
  }
  return fake::enqueue(stream, {node});
}

CUresult cuMemAllocAsync(CUdeviceptr* pointer, size_t bytes, CUstream stream) {
  CUmemoryPool pool = &Locked()->default_pool;
  return cuMemAllocFromPoolAsync(pointer, bytes, pool, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
  if (!fake::resolve(stream)->capture) free_plain(pointer);
  return fake::enqueue(stream, {{.type = CU_GRAPH_NODE_TYPE_MEM_FREE, .address = pointer}});
}

CUresult cuMemGetAllocationGranularity(size_t* page, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return *page = kGpuPage, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return *start = reserve(bytes, PROT_NONE), CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  return munmap(host(start), bytes), CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* kind, unsigned long long) {
  FAKE_MAY_FLAKE();
  if (bytes % kGpuPage != 0) return CUDA_ERROR_INVALID_VALUE;
  if (!Locked()->usage.take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  const int file = memfd_create("fake-cuda", MFD_CLOEXEC);
  *handle = new_handle(file, bytes, *kind);
  return ftruncate(file, static_cast<off_t>(bytes)) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  FAKE_MAY_FLAKE();
  return Locked()->handles.erase(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  FAKE_MAY_FLAKE();
  const Locked memory;
  if (!memory->handles.contains(handle) || memory->mapped.contains(address))
    return CUDA_ERROR_INVALID_VALUE;
  const Mapped& made = memory->mapped[address] = {bytes, memory->handles[handle]};
  const void* mapping =
      mmap(host(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, made.physical->file, 0);
  return mapping == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc*, size_t) {
  FAKE_MAY_FLAKE();
  if (!Locked()->mapped.contains(address)) return CUDA_ERROR_INVALID_VALUE;
  return mprotect(host(address), bytes, PROT_READ | PROT_WRITE), CUDA_SUCCESS;
}

// The range must be whole mappings, with no hole.
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  FAKE_MAY_FLAKE();
  const Locked memory;
  CUdeviceptr end = address;
  while (end < address + bytes && memory->mapped.contains(end)) end += memory->mapped[end].bytes;
  if (end != address + bytes) return CUDA_ERROR_INVALID_VALUE;
  reserve(bytes, PROT_NONE, address);
  memory->mapped.erase(memory->mapped.find(address), memory->mapped.lower_bound(end));
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* file, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long) {
  const Locked memory;
  const auto found = memory->handles.find(handle);
  if (found == memory->handles.end() || found->second->kind.requestedHandleTypes != type)
    return CUDA_ERROR_INVALID_VALUE;
  return *static_cast<int*>(file) = dup(found->second->file), CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* file,
                                        CUmemAllocationHandleType) {
  return *handle = new_handle(dup(static_cast<int>(reinterpret_cast<intptr_t>(file))), 0, {}),
         CUDA_SUCCESS;
}

// Sluice answers these for movable memory, and no test asks about any other.
CUresult cuIpcGetMemHandle(CUipcMemHandle*, CUdeviceptr) { return CUDA_ERROR_INVALID_VALUE; }
CUresult cuIpcOpenMemHandle(CUdeviceptr*, CUipcMemHandle, unsigned) {
  return CUDA_ERROR_INVALID_VALUE;
}
CUresult cuIpcCloseMemHandle(CUdeviceptr) { return CUDA_ERROR_INVALID_VALUE; }
CUresult cuMemGetAddressRange(CUdeviceptr*, size_t*, CUdeviceptr) { return CUDA_ERROR_NOT_FOUND; }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  FAKE_MAY_FLAKE();
  const auto copy = [=] { std::memcpy(host(to), host(from), bytes); };
  return fake::enqueue(stream, {{CU_GRAPH_NODE_TYPE_MEMCPY, {copy}}});
}
