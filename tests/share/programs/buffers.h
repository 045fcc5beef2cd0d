#pragma once

#include <atomic>
#include <fstream>
#include <map>

#include "../fake/fake.h"

// Device memory that kernels count in, so that any lost or stale page shows.
namespace buffers {

constexpr long kStride = 64 << 10;  // Between two counters.

struct Buffer {
  size_t bytes;
  long launches = 0;
};

inline std::map<CUdeviceptr, Buffer> all;
inline std::atomic<long> wrong = 0;

inline long& counter(CUdeviceptr start, size_t offset) {
  return *reinterpret_cast<long*>(start + offset);
}

inline void count_up(const FakeKernelArguments& kernel) {
  const long start = kernel.payload[0], bytes = kernel.payload[1], launches = kernel.payload[2];
  for (long offset = 0; offset < bytes; offset += kStride) {
    if (launches > 0 && counter(start, offset) != offset + launches) ++wrong;
    counter(start, offset) = offset + launches + 1;
  }
}

// One kernel for each buffer.
inline CUresult touch(int microseconds, CUstream stream) {
  CUfunction function = nullptr;
  cuModuleGetFunction(&function, nullptr, "count_up");
  for (auto& [start, buffer] : all) {
    FakeKernelArguments kernel{
        microseconds,
        count_up,
        {static_cast<long>(start), static_cast<long>(buffer.bytes), buffer.launches}};
    void* parameters[] = {&kernel};
    if (const CUresult failure =
            cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, nullptr))
      return failure;
    ++buffer.launches;
  }
  return CUDA_SUCCESS;
}

// As PyTorch's expandable segments do it, with a handle for each 4 MiB. Gives the last of them.
inline CUresult map(CUdeviceptr& start, size_t bytes, CUmemGenericAllocationHandle& handle,
                    bool releases) {
  constexpr size_t kPart = 4 << 20;
  const CUmemAllocationProp kind{.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUresult result = cuMemAddressReserve(&start, bytes, 0, 0, 0);
  for (size_t offset = 0; offset < bytes && !result; offset += kPart) {
    result = cuMemCreate(&handle, kPart, &kind, 0);
    if (!result) result = cuMemMap(start + offset, kPart, 0, handle, 0);
    if (!result && releases) cuMemRelease(handle);
  }
  return result ? result : cuMemSetAccess(start, bytes, &access, 1);
}

inline CUresult share(CUdeviceptr start, const std::string& path) {
  CUipcMemHandle handle{};
  const CUresult result = cuIpcGetMemHandle(&handle, start);
  std::ofstream(path).write(handle.reserved, sizeof handle);
  return result;
}

// Gives the first counter, or minus the error.
inline long read_shared(const std::string& path) {
  CUipcMemHandle handle{};
  std::ifstream(path).read(handle.reserved, sizeof handle);
  CUdeviceptr start = 0;
  if (const CUresult failure = cuIpcOpenMemHandle(&start, handle, 0)) return -failure;
  const long first = counter(start, 0);
  return cuIpcCloseMemHandle(start) ? -1 : first;
}

}  // namespace buffers
