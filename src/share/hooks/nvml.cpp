// NVML. Inside a client that has a cap, a GPU is as large as the cap and holds only that client.

#include "share/hooks/hook.h"

// As nvml.h has it, like the structures below. The wheels of CUDA's headers lack that file.
extern "C" int nvmlDeviceGetUUID(void* device, char* uuid, unsigned room);

namespace sluice::share {
namespace {

struct NvmlMemory {
  uint64_t total, free, used;
};

struct NvmlMemoryV2 {
  unsigned version;
  uint64_t total, reserved, free, used;
};

// From the table's file, since a monitor doesn't use the GPU, and so takes no place in it.
uint64_t memory_of_client(uint64_t client, const std::string& gpu) {
  uint64_t used = 0;
  ClientTable::read(StateFolder().path() / (gpu + ClientTable::kExtension), [&](const Slot& slot) {
    if (slot.client == client) used += slot.memory;
  });
  return used;
}

constexpr auto nvml_memory_info = [](auto next, void* device, auto* info) {
  const int status = next(device, info);
  attempt([&](Process& process) {
    const uint64_t cap = process.settings.memory_cap;
    const auto name_gpu = SLUICE_SIBLING(next.library, nvmlDeviceGetUUID);
    char gpu[96] = "";
    if (status || !cap || !name_gpu || name_gpu(device, gpu, sizeof gpu)) return;
    info->total = std::min(info->total, cap);
    info->used = std::min(memory_of_client(process.settings.client, gpu), info->total);
    info->free = std::min(info->free, info->total - info->used);
    if constexpr (requires { info->reserved; }) info->reserved = 0;
  });
  return status;
};

}  // namespace

SLUICE_HOOK_AS(nvmlDeviceGetMemoryInfo, int(void*, NvmlMemory*), nvml_memory_info);
SLUICE_HOOK_AS(nvmlDeviceGetMemoryInfo_v2, int(void*, NvmlMemoryV2*), nvml_memory_info);

}  // namespace sluice::share
