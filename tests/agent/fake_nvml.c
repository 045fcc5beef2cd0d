/* A libnvidia-ml.so.1 with the fake driver's GPUs. A handle is a GPU's index.
 *
 * FAKE_CUDA_COUNT   how many there are
 * FAKE_NVML_LOST    a file: while it exists, the last GPU is lost
 * FAKE_NVML_MIG     if set, the last GPU is split by MIG
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { kSuccess = 0, kNotFound = 6, kGpuIsLost = 15, kFirstUuidByte = 0xf0 };

static unsigned count(void) {
  const char* told = getenv("FAKE_CUDA_COUNT");
  return told ? atoi(told) : 2;
}

int nvmlInit_v2(void) { return kSuccess; }
int nvmlDeviceGetCount_v2(unsigned* gpus) { return *gpus = count(), kSuccess; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t* gpu) { return *gpu = index, kSuccess; }

int nvmlDeviceGetHandleByUUID(const char* uuid, uintptr_t* gpu) {
  *gpu = strtoul(uuid + sizeof "GPU-xxxxxx" - 1, NULL, 16) - kFirstUuidByte;
  return *gpu < count() ? kSuccess : kNotFound;
}

int nvmlDeviceGetUUID(uintptr_t gpu, char* uuid, unsigned room) {
  const unsigned pair = (kFirstUuidByte + gpu) * 0x101;
  snprintf(uuid, room, "GPU-%x%x-%x-%x-%x-%x%x%x", pair, pair, pair, pair, pair, pair, pair, pair);
  return kSuccess;
}

int nvmlDeviceGetName(uintptr_t gpu, char* name, unsigned room) {
  return (void)gpu, snprintf(name, room, "Simulated GPU"), kSuccess;
}

int nvmlDeviceGetMigMode(uintptr_t gpu, unsigned* current, unsigned* pending) {
  return *current = *pending = getenv("FAKE_NVML_MIG") && gpu == count() - 1, kSuccess;
}

int nvmlDeviceGetMemoryInfo(uintptr_t gpu, uint64_t total_free_used[3]) {
  const char* lost = getenv("FAKE_NVML_LOST");
  total_free_used[0] = total_free_used[1] = UINT64_C(16) << 30;
  return lost && access(lost, F_OK) == 0 && gpu == count() - 1 ? kGpuIsLost : kSuccess;
}
