#include "share/runtime/context.h"

#include "gpu/loader.h"

namespace sluice::share {

Gpu::Gpu(const Driver& driver, CUdevice device) : device(device) {
  CUuuid id{};
  driver.cuDeviceGetUuid.checked(&id, device);
  uuid = gpu::uuid_text(id.bytes);
  driver.cuDeviceGetAttribute.checked(&sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  driver.cuDeviceTotalMem(&memory, device);
  int major = 0, minor = 0, mps = 0;
  driver.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  driver.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  architecture = 10 * major + minor;
  driver.cuDeviceGetAttribute(&mps, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device);
  under_mps = mps != 0;
}

Event Context::take(bool timed) {
  if (const std::lock_guard lock(mutex_); !spare_[timed].empty()) {
    const Event event{spare_[timed].back(), timed};
    spare_[timed].pop_back();
    return event;
  }
  const DriverScope scope = enter();
  Event event{.timed = timed};
  driver.cuEventCreate(&event.handle, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
  return event;
}

Event Context::record(CUstream stream, bool timed) {
  const Event event = take(timed);
  if (event && driver.cuEventRecord(event.handle, stream) == CUDA_SUCCESS) return event;
  recycle(event);
  return {};
}

void Context::recycle(Event event) {
  if (!event) return;
  const std::lock_guard lock(mutex_);
  spare_[event.timed].push_back(event.handle);
}

}  // namespace sluice::share
