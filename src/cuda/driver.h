#pragma once

#include <cuda.h>

#include <string_view>

// NVIDIA's libraries are loaded at run time, so that one build also serves machines without them.
namespace sluice::cuda {

// From the loader's path, or else from NVIDIA's wheels beside this package. An Error if absent.
void* load_nvidia_library(const char* file_name);
// An Error if the library lacks it.
void* find_symbol(void* library, const char* name);

// A member that points to the function `name` of `library`, in a struct that declares that first.
// The headers' macros choose the ABI version, as they do for a program that links.
#define SLUICE_IMPORT(name) SLUICE_IMPORT_EXPANDED(name)
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define SLUICE_IMPORT_EXPANDED(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find_symbol(library, #name))
// NOLINTEND(bugprone-macro-parentheses)

struct Driver {
  void* library = load_nvidia_library("libcuda.so.1");

  SLUICE_IMPORT(cuInit);
  SLUICE_IMPORT(cuGetErrorString);
  SLUICE_IMPORT(cuDeviceGet);
  SLUICE_IMPORT(cuDeviceGetName);
  SLUICE_IMPORT(cuDeviceGetAttribute);
  SLUICE_IMPORT(cuDevicePrimaryCtxRetain);
  SLUICE_IMPORT(cuCtxSetCurrent);
  SLUICE_IMPORT(cuCtxGetDevice);
  SLUICE_IMPORT(cuCtxPushCurrent);
  SLUICE_IMPORT(cuCtxPopCurrent);
  SLUICE_IMPORT(cuMemAlloc);
  SLUICE_IMPORT(cuMemFree);
  SLUICE_IMPORT(cuMemAllocFromPoolAsync);
  SLUICE_IMPORT(cuMemFreeAsync);
  SLUICE_IMPORT(cuMemcpyAsync);
  SLUICE_IMPORT(cuMemPoolCreate);
  SLUICE_IMPORT(cuMemPoolSetAttribute);
  SLUICE_IMPORT(cuModuleLoadData);
  SLUICE_IMPORT(cuModuleGetFunction);
  SLUICE_IMPORT(cuLaunchKernel);
  SLUICE_IMPORT(cuLaunchKernelEx);
  SLUICE_IMPORT(cuOccupancyMaxActiveBlocksPerMultiprocessor);
  SLUICE_IMPORT(cuEventCreate);
  SLUICE_IMPORT(cuEventRecord);
  SLUICE_IMPORT(cuEventSynchronize);
  SLUICE_IMPORT(cuEventElapsedTime);
  SLUICE_IMPORT(cuEventDestroy);
  SLUICE_IMPORT(cuStreamCreate);
  SLUICE_IMPORT(cuStreamDestroy);
  SLUICE_IMPORT(cuStreamSynchronize);
  SLUICE_IMPORT(cuStreamIsCapturing);
  SLUICE_IMPORT(cuStreamBeginCapture);
  SLUICE_IMPORT(cuStreamEndCapture);
  SLUICE_IMPORT(cuGraphInstantiateWithFlags);
  SLUICE_IMPORT(cuGraphLaunch);
  SLUICE_IMPORT(cuGraphExecDestroy);
  SLUICE_IMPORT(cuGraphDestroy);
};

const Driver& driver();

// Throws an Error, "ACTION: what the driver says", unless `result` is success.
void check(CUresult result, std::string_view action);

bool is_capturing(CUstream stream);

}  // namespace sluice::cuda
