#include "agent/nvml.h"

#include <dlfcn.h>

#include "share/tools/snapshot.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::agent {
namespace {

// By name, since a build may lack NVML's header. Gives NVML's status, where zero is success.
int nvml(const char* name, auto... args) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  if (!library) fail<Error>("no NVIDIA driver is installed");
  const auto function = reinterpret_cast<int (*)(decltype(args)...)>(dlsym(library, name));
  return function ? function(args...) : -1;
}

}  // namespace

std::vector<Gpu> list_gpus() {
  if (const int error = nvml("nvmlInit_v2")) fail<Error>("NVML won't start: error {}", error);
  unsigned count = 0;
  nvml("nvmlDeviceGetCount_v2", &count);

  std::vector<Gpu> gpus;
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    char uuid[96] = "", model[96] = "";
    unsigned is_split = 0, will_be_split = 0;
    if (nvml("nvmlDeviceGetHandleByIndex_v2", index, &device) ||
        nvml("nvmlDeviceGetUUID", device, +uuid, unsigned{sizeof uuid})) {
      log::warn("GPU {} doesn't answer, and is left out", index);
    } else if (!nvml("nvmlDeviceGetMigMode", device, &is_split, &will_be_split) && is_split) {
      log::warn("{} is split by MIG, and is left out", uuid);
    } else {
      nvml("nvmlDeviceGetName", device, +model, unsigned{sizeof model});
      gpus.push_back({uuid, share::printable(model)});
    }
  }
  return gpus;
}

bool answers(const Gpu& gpu) {
  constexpr int kNotSupported = 3;  // As on a GPU that shares the host's memory.
  void* device = nullptr;
  unsigned long long total_free_used[3];
  if (nvml("nvmlDeviceGetHandleByUUID", gpu.uuid.c_str(), &device)) return false;
  const int status = nvml("nvmlDeviceGetMemoryInfo", device, +total_free_used);
  return status == 0 || status == kNotSupported;
}

}  // namespace sluice::agent
