#pragma once

#include <cuda.h>

#include <atomic>
#include <string_view>

#include "support/error.h"

// Sluice's own calls to CUDA's driver.
namespace sluice::gpu {

// The headers' macros choose each function's ABI version, as they do for a program that links.
#define SLUICE_DRIVER_FUNCTION(name) SLUICE_DRIVER_FUNCTION_EXPANDED(name)
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define SLUICE_DRIVER_FUNCTION_EXPANDED(name) \
  Function<decltype(::name)> name { *this, #name }
// NOLINTEND(bugprone-macro-parentheses)

// A table of functions, each found at its first call. The lookup decides whose they are: the
// compiler's go through the scheduler's hooks, and the scheduler's pass them by.
class Driver {
 public:
  using Lookup = void* (*)(const char* name);

  template <class Signature>
  struct Function;

  template <class... Args>
  struct Function<CUresult(Args...)> {
    using Pointer = CUresult (*)(Args...);

    // CUDA_ERROR_NOT_SUPPORTED if the driver lacks it.
    CUresult operator()(Args... args) const {
      Pointer function = found.load(std::memory_order_relaxed);
      if (!function) found = function = reinterpret_cast<Pointer>(driver.lookup_(name));
      return function ? function(args...) : CUDA_ERROR_NOT_SUPPORTED;
    }
    void checked(Args... args) const { driver.check((*this)(args...), name); }

    const Driver& driver;
    const char* name;
    mutable std::atomic<Pointer> found = nullptr;
  };

  constexpr explicit Driver(Lookup lookup) : lookup_(lookup) {}

  // Throws an Error, "ACTION: what the driver says", unless `result` is success.
  void check(CUresult result, std::string_view action) const {
    if (result == CUDA_SUCCESS) return;
    const char* message = nullptr;
    cuGetErrorString(result, &message);
    fail<Error>("{}: {}", action, message ? message : "unknown CUDA error");
  }

  // Null if the thread has none.
  CUcontext current_context() const {
    CUcontext context = nullptr;
    cuCtxGetCurrent(&context);
    return context;
  }

  // Null if the device has none at the moment.
  CUcontext active_primary_context(CUdevice device) const {
    unsigned flags = 0;
    int is_active = 0;
    CUcontext primary = nullptr;
    cuDevicePrimaryCtxGetState(device, &flags, &is_active);
    if (is_active && !cuDevicePrimaryCtxRetain(&primary, device)) cuDevicePrimaryCtxRelease(device);
    return primary;
  }

  // A stream that can't answer counts as capturing, so that it is left alone.
  bool is_capturing(CUstream stream) const {
    CUstreamCaptureStatus status{};
    return cuStreamIsCapturing(stream, &status) || status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  SLUICE_DRIVER_FUNCTION(cuInit);
  SLUICE_DRIVER_FUNCTION(cuDriverGetVersion);
  SLUICE_DRIVER_FUNCTION(cuGetErrorString);
  SLUICE_DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode);

  SLUICE_DRIVER_FUNCTION(cuDeviceGet);
  SLUICE_DRIVER_FUNCTION(cuDeviceGetAttribute);
  SLUICE_DRIVER_FUNCTION(cuDeviceGetDevResource);
  SLUICE_DRIVER_FUNCTION(cuDeviceGetMemPool);
  SLUICE_DRIVER_FUNCTION(cuDeviceGetGraphMemAttribute);
  SLUICE_DRIVER_FUNCTION(cuDeviceGraphMemTrim);
  SLUICE_DRIVER_FUNCTION(cuDeviceTotalMem);
  SLUICE_DRIVER_FUNCTION(cuDeviceGetName);
  SLUICE_DRIVER_FUNCTION(cuDeviceGetUuid);
  SLUICE_DRIVER_FUNCTION(cuDevicePrimaryCtxGetState);
  SLUICE_DRIVER_FUNCTION(cuDevicePrimaryCtxRelease);
  SLUICE_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  SLUICE_DRIVER_FUNCTION(cuDevResourceGenerateDesc);
  SLUICE_DRIVER_FUNCTION(cuDevSmResourceSplitByCount);

  SLUICE_DRIVER_FUNCTION(cuCtxFromGreenCtx);
  SLUICE_DRIVER_FUNCTION(cuCtxGetCurrent);
  SLUICE_DRIVER_FUNCTION(cuCtxGetDevice);
  SLUICE_DRIVER_FUNCTION(cuCtxGetStreamPriorityRange);
  SLUICE_DRIVER_FUNCTION(cuCtxPopCurrent);
  SLUICE_DRIVER_FUNCTION(cuCtxPushCurrent);
  SLUICE_DRIVER_FUNCTION(cuCtxSetCurrent);
  SLUICE_DRIVER_FUNCTION(cuCtxSynchronize);
  SLUICE_DRIVER_FUNCTION(cuGreenCtxCreate);
  SLUICE_DRIVER_FUNCTION(cuGreenCtxDestroy);
  SLUICE_DRIVER_FUNCTION(cuGreenCtxStreamCreate);

  SLUICE_DRIVER_FUNCTION(cuMemAlloc);
  SLUICE_DRIVER_FUNCTION(cuMemHostAlloc);
  SLUICE_DRIVER_FUNCTION(cuMemFreeHost);
  SLUICE_DRIVER_FUNCTION(cuMemAllocFromPoolAsync);
  SLUICE_DRIVER_FUNCTION(cuMemcpyAsync);
  SLUICE_DRIVER_FUNCTION(cuMemFree);
  SLUICE_DRIVER_FUNCTION(cuMemFreeAsync);
  SLUICE_DRIVER_FUNCTION(cuMemGetInfo);
  SLUICE_DRIVER_FUNCTION(cuMemHostGetDevicePointer);
  SLUICE_DRIVER_FUNCTION(cuMemHostRegister);
  SLUICE_DRIVER_FUNCTION(cuMemHostUnregister);
  SLUICE_DRIVER_FUNCTION(cuMemPoolCreate);
  SLUICE_DRIVER_FUNCTION(cuMemPoolGetAttribute);
  SLUICE_DRIVER_FUNCTION(cuMemPoolSetAttribute);
  SLUICE_DRIVER_FUNCTION(cuMemPoolTrimTo);

  SLUICE_DRIVER_FUNCTION(cuMemAddressFree);
  SLUICE_DRIVER_FUNCTION(cuMemAddressReserve);
  SLUICE_DRIVER_FUNCTION(cuMemCreate);
  SLUICE_DRIVER_FUNCTION(cuMemExportToShareableHandle);
  SLUICE_DRIVER_FUNCTION(cuMemGetAllocationGranularity);
  SLUICE_DRIVER_FUNCTION(cuMemImportFromShareableHandle);
  SLUICE_DRIVER_FUNCTION(cuMemMap);
  SLUICE_DRIVER_FUNCTION(cuMemRelease);
  SLUICE_DRIVER_FUNCTION(cuMemSetAccess);
  SLUICE_DRIVER_FUNCTION(cuMemUnmap);

  SLUICE_DRIVER_FUNCTION(cuFuncGetAttribute);
  SLUICE_DRIVER_FUNCTION(cuFuncGetModule);
  SLUICE_DRIVER_FUNCTION(cuFuncGetName);
  SLUICE_DRIVER_FUNCTION(cuFuncSetAttribute);
  SLUICE_DRIVER_FUNCTION(cuKernelGetFunction);
  SLUICE_DRIVER_FUNCTION(cuKernelGetLibrary);
  SLUICE_DRIVER_FUNCTION(cuKernelGetName);
  SLUICE_DRIVER_FUNCTION(cuLaunchKernel);
  SLUICE_DRIVER_FUNCTION(cuLaunchKernelEx);
  SLUICE_DRIVER_FUNCTION(cuLibraryGetKernel);
  SLUICE_DRIVER_FUNCTION(cuModuleGetFunction);
  SLUICE_DRIVER_FUNCTION(cuModuleLoadData);
  SLUICE_DRIVER_FUNCTION(cuModuleUnload);
  SLUICE_DRIVER_FUNCTION(cuOccupancyMaxActiveBlocksPerMultiprocessor);

  SLUICE_DRIVER_FUNCTION(cuStreamBeginCapture);
  SLUICE_DRIVER_FUNCTION(cuStreamCreate);
  SLUICE_DRIVER_FUNCTION(cuStreamCreateWithPriority);
  SLUICE_DRIVER_FUNCTION(cuStreamDestroy);
  SLUICE_DRIVER_FUNCTION(cuStreamEndCapture);
  SLUICE_DRIVER_FUNCTION(cuStreamGetCtx);
  SLUICE_DRIVER_FUNCTION(cuStreamIsCapturing);
  SLUICE_DRIVER_FUNCTION(cuStreamQuery);
  SLUICE_DRIVER_FUNCTION(cuStreamSynchronize);
  SLUICE_DRIVER_FUNCTION(cuStreamWaitEvent);
  SLUICE_DRIVER_FUNCTION(cuStreamWaitValue32);
  SLUICE_DRIVER_FUNCTION(cuStreamWriteValue32);

  SLUICE_DRIVER_FUNCTION(cuGraphAddBatchMemOpNode);
  SLUICE_DRIVER_FUNCTION(cuGraphAddDependencies);
  SLUICE_DRIVER_FUNCTION(cuGraphAddKernelNode);
  SLUICE_DRIVER_FUNCTION(cuGraphChildGraphNodeGetGraph);
  SLUICE_DRIVER_FUNCTION(cuGraphClone);
  SLUICE_DRIVER_FUNCTION(cuGraphDestroy);
  SLUICE_DRIVER_FUNCTION(cuGraphExecBatchMemOpNodeSetParams);
  SLUICE_DRIVER_FUNCTION(cuGraphExecChildGraphNodeSetParams);
  SLUICE_DRIVER_FUNCTION(cuGraphExecDestroy);
  SLUICE_DRIVER_FUNCTION(cuGraphExecGetFlags);
  SLUICE_DRIVER_FUNCTION(cuGraphExecKernelNodeSetParams);
  SLUICE_DRIVER_FUNCTION(cuGraphExecUpdate);
  SLUICE_DRIVER_FUNCTION(cuGraphGetEdges);
  SLUICE_DRIVER_FUNCTION(cuGraphGetNodes);
  SLUICE_DRIVER_FUNCTION(cuGraphInstantiateWithFlags);
  SLUICE_DRIVER_FUNCTION(cuGraphKernelNodeCopyAttributes);
  SLUICE_DRIVER_FUNCTION(cuGraphKernelNodeGetAttribute);
  SLUICE_DRIVER_FUNCTION(cuGraphKernelNodeGetParams);
  SLUICE_DRIVER_FUNCTION(cuGraphKernelNodeSetParams);
  SLUICE_DRIVER_FUNCTION(cuGraphLaunch);
  SLUICE_DRIVER_FUNCTION(cuGraphMemAllocNodeGetParams);
  SLUICE_DRIVER_FUNCTION(cuGraphMemFreeNodeGetParams);
  SLUICE_DRIVER_FUNCTION(cuGraphNodeFindInClone);
  SLUICE_DRIVER_FUNCTION(cuGraphNodeGetType);
  SLUICE_DRIVER_FUNCTION(cuGraphRemoveDependencies);

  SLUICE_DRIVER_FUNCTION(cuEventCreate);
  SLUICE_DRIVER_FUNCTION(cuEventDestroy);
  SLUICE_DRIVER_FUNCTION(cuEventQuery);
  SLUICE_DRIVER_FUNCTION(cuEventRecord);
  SLUICE_DRIVER_FUNCTION(cuEventSynchronize);
  // By its first name, which CUDA 12 drivers have as well.
  Function<decltype(::cuEventElapsedTime)> cuEventElapsedTime{*this, "cuEventElapsedTime"};

 private:
  Lookup lookup_;
};

// Makes a context current, and keeps our calls from breaking another thread's stream capture.
class DriverScope {
 public:
  DriverScope(const Driver& driver, CUcontext context) : driver_(driver) {
    driver.cuThreadExchangeStreamCaptureMode(&mode_);
    is_pushed_ = context != driver.current_context() && !driver.cuCtxPushCurrent(context);
  }
  DriverScope(const DriverScope&) = delete;
  ~DriverScope() {
    CUcontext popped = nullptr;
    if (is_pushed_) driver_.cuCtxPopCurrent(&popped);
    driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool is_pushed_;
};

}  // namespace sluice::gpu
