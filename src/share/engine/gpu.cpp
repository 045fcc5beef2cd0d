#include "share/engine/gpu.h"

#include <fmt/format.h>

namespace sluice::share {

Gpu::Gpu(CUdevice device) : device(device), uuid("GPU") {
  CUuuid bytes{};
  SLUICE_CU_CHECK(cuDeviceGetUuid, &bytes, device);
  for (int i = 0; i < 16; ++i) {
    const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    uuid += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<uint8_t>(bytes.bytes[i]));
  }
  SLUICE_CU_CHECK(cuDeviceGetAttribute, &sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                  device);
  int mps = 0;
  SLUICE_CU(cuDeviceGetAttribute, &mps, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device);
  under_mps = mps != 0;
}

Event Context::take(bool timed) {
  if (const std::lock_guard lock(mutex_); !spare_[timed].empty()) {
    const Event event{spare_[timed].back(), timed};
    spare_[timed].pop_back();
    return event;
  }
  const DriverScope scope(handle);
  Event event{.timed = timed};
  SLUICE_CU(cuEventCreate, &event.handle, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
  return event;
}

Event Context::record(CUstream stream, bool timed) {
  const Event event = take(timed);
  if (event && SLUICE_CU(cuEventRecord, event.handle, stream) == CUDA_SUCCESS) return event;
  recycle(event);
  return {};
}

void Context::recycle(Event event) {
  if (!event) return;
  const std::lock_guard lock(mutex_);
  spare_[event.timed].push_back(event.handle);
}

}  // namespace sluice::share
