#include "share/engine/driver.h"

#include "support/error.h"

namespace sluice::share {

void check_driver(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  SLUICE_CU(cuGetErrorName, result, &name);
  fail<Error>("{} gave {}", function, name ? name : "an unknown error");
}

CUcontext current_context() {
  CUcontext context = nullptr;
  SLUICE_CU(cuCtxGetCurrent, &context);
  return context;
}

CUcontext active_primary_context(CUdevice device) {
  unsigned flags = 0;
  int is_active = 0;
  CUcontext primary = nullptr;
  SLUICE_CU(cuDevicePrimaryCtxGetState, device, &flags, &is_active);
  if (is_active && SLUICE_CU(cuDevicePrimaryCtxRetain, &primary, device) == CUDA_SUCCESS) {
    SLUICE_CU(cuDevicePrimaryCtxRelease, device);
  }
  return primary;
}

// A stream that can't answer counts as capturing, so that it is left alone.
bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return SLUICE_CU(cuStreamIsCapturing, stream, &status) != CUDA_SUCCESS ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

DriverScope::DriverScope(CUcontext context) {
  SLUICE_CU(cuThreadExchangeStreamCaptureMode, &mode_);
  pushed_ = context != current_context() && SLUICE_CU(cuCtxPushCurrent, context) == CUDA_SUCCESS;
}

DriverScope::~DriverScope() {
  CUcontext popped = nullptr;
  if (pushed_) SLUICE_CU(cuCtxPopCurrent, &popped);
  SLUICE_CU(cuThreadExchangeStreamCaptureMode, &mode_);
}

}  // namespace sluice::share
