// The device, its contexts, and the look-up of functions.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <thread>

#include "fake.h"

namespace {

constexpr int kMultiprocessors = 16;

CUctx_st primaries[] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
thread_local CUcontext context_stack[8];
thread_local int context_depth = 0;

struct SharedCounters {
  std::atomic<int64_t> issued;
  std::atomic<int64_t> finished;
  std::atomic<int64_t> busy_until;
};

SharedCounters* map_counters(const char* variable) {
  const char* path = std::getenv(variable);
  const int file = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
  if (file < 0 || ftruncate(file, sizeof(SharedCounters)) != 0) return nullptr;
  return static_cast<SharedCounters*>(
      mmap(nullptr, sizeof(SharedCounters), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

SharedCounters* mps() {
  static SharedCounters* const counters = map_counters("FAKE_CUDA_MPS");
  return counters;
}

CUresult newer_version() { return CUDA_SUCCESS; }

}  // namespace

CUresult fake::injected_failure(const char* function) {
  static const char* const told = std::getenv("FAKE_CUDA_FAIL");
  if (virtual_time()) ++virtual_time()->calls[function];
  const char* failures = virtual_time() ? virtual_time()->failures : told;
  const char* entry = failures ? std::strstr(failures, function) : nullptr;
  return entry ? static_cast<CUresult>(std::atoi(std::strchr(entry, '=') + 1)) : CUDA_SUCCESS;
}

CUcontext fake::current() { return context_stack[context_depth]; }

// A reservation and not a lock, so that a stopped process holds nobody.
fake::Nanos fake::reserve_device(Nanos duration) {
  if (VirtualTime* time = virtual_time())
    return time->device_busy_until = std::max(time->device_busy_until, now()) + duration;
  static SharedCounters* const device = map_counters("FAKE_CUDA_DEVICE");
  const int64_t start = now().count();
  int64_t end = start + duration.count();
  for (int64_t free_at = 0; device && !device->busy_until.compare_exchange_weak(free_at, end);) {
    end = std::max(free_at, start) + duration.count();
  }
  return Nanos(end);
}

void fake::count_unfinished(int change) {
  if (mps()) ++(change > 0 ? mps()->issued : mps()->finished);
}

void fake::wait_for_all_processes() {
  if (!mps()) return;
  const int64_t issued = mps()->issued;
  while (mps()->finished < issued) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

CUresult cuInit(unsigned) {
  FAKE_MAY_FAIL();
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* count) {
  const char* told = std::getenv("FAKE_CUDA_COUNT");
  return *count = told ? std::atoi(told) : 2, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  const char* told = std::getenv("FAKE_CUDA_NAME");
  std::snprintf(name, room, "%s", told ? told : "Simulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  FAKE_MAY_FAIL();
  // A container's first device is the one that NVIDIA's runtime was told to show it.
  unsigned first = 0xf0;
  if (const char* shown = std::getenv("NVIDIA_VISIBLE_DEVICES"))
    std::sscanf(shown, "GPU-%2x", &first);
  std::memset(uuid, static_cast<int>(first) + device, sizeof *uuid);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const bool is_under_mps =
      fake::virtual_time() ? fake::virtual_time()->is_under_mps : mps() != nullptr;
  *value = 0;
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = kMultiprocessors;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = 9;
  if (attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) *value = 1;
  if (attribute == CU_DEVICE_ATTRIBUTE_MPS_ENABLED) *value = is_under_mps;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (!fake::charge_context()) return CUDA_ERROR_OUT_OF_MEMORY;
  const fake::Lock lock = fake::lock();
  ++(*context = &primaries[device])->references;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  const fake::Lock lock = fake::lock();
  --primaries[device].references;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  fake::synchronise(&primaries[device]);
  const fake::Lock lock = fake::lock();
  primaries[device].references = 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* is_active) {
  const fake::Lock lock = fake::lock();
  return *is_active = primaries[device].references > 0, CUDA_SUCCESS;
}

CUresult cuDeviceGetDevResource(CUdevice, CUdevResource* resource, CUdevResourceType) {
  return resource->sm.smCount = kMultiprocessors, CUDA_SUCCESS;
}

CUresult cuDevSmResourceSplitByCount(CUdevResource* part, unsigned*, const CUdevResource*,
                                     CUdevResource*, unsigned, unsigned count) {
  return part->sm.smCount = count, CUDA_SUCCESS;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc*, CUdevResource*, unsigned) {
  return CUDA_SUCCESS;
}

// A green context holds a reference to its primary one.
CUresult cuGreenCtxCreate(CUgreenCtx* green, CUdevResourceDesc, CUdevice device, unsigned) {
  FAKE_MAY_FAIL();
  const fake::Lock lock = fake::lock();
  ++primaries[device].references;
  return *green = reinterpret_cast<CUgreenCtx>(new CUctx_st{device}), CUDA_SUCCESS;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
  const fake::Lock lock = fake::lock();
  auto* context = reinterpret_cast<CUcontext>(green);
  context->is_destroyed = true;
  return --primaries[context->device].references, CUDA_SUCCESS;
}

CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx green) {
  return *context = reinterpret_cast<CUcontext>(green), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = fake::current(), CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) {
  return context_stack[context_depth] = context, CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  if (const fake::Lock lock = fake::lock(); context->is_destroyed) std::abort();
  return context_stack[++context_depth] = context, CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  return *context = context_stack[context_depth--], CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (!fake::current()) return CUDA_ERROR_INVALID_CONTEXT;
  return *device = fake::current()->device, CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void*, size_t, unsigned) {
  FAKE_MAY_FAIL();
  if (fake::breaks_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return fake::count_resource(1), CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void*) { return fake::count_resource(-1), CUDA_SUCCESS; }

CUresult cuMemHostGetDevicePointer(CUdeviceptr* pointer, void* host, unsigned) {
  return *pointer = reinterpret_cast<CUdeviceptr>(host), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  static std::atomic<bool> is_copy = false;
  return *module = new CUmod_st{is_copy.exchange(true)}, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  static auto* const functions = new std::map<std::pair<CUmodule, std::string>, CUfunc_st>;
  const fake::Lock lock = fake::lock();
  return *function = &functions->try_emplace({module, name}, name, module).first->second,
         CUDA_SUCCESS;
}

CUresult cuFuncGetModule(CUmodule* module, CUfunction function) {
  return *module = function->module, CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) {
  return *value = 0, CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuFuncGetName(const char** name, CUfunction function) {
  return *name = function->name.c_str(), CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return *blocks = 1, CUDA_SUCCESS;
}

// By dlvsym, as a driver's own table doesn't pass through a preloaded dlsym.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t flags,
                          CUdriverProcAddressQueryResult*) {
  void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const std::string stem = name;
  const std::string suffix = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? "_ptsz" : "";
  for (const std::string& symbol : {stem + "_v2" + suffix, stem + suffix, stem + "_v2", stem}) {
    *function = dlvsym(self, symbol.c_str(), "FAKE");
    if (*function) break;
  }
  const char* newer = std::getenv("FAKE_CUDA_NEWER");
  if (newer && stem == newer) *function = reinterpret_cast<void*>(newer_version);
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
