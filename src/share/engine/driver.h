#pragma once

#include <cuda.h>

#include <atomic>

#include "share/engine/symbols.h"

// Sluice's own calls to the driver, which are not scheduled.
namespace sluice::share {

template <Name kName, class Function, class... Args>
CUresult call_driver(Args... args) {
  static std::atomic<Function*> found = nullptr;
  Function* function = found.load(std::memory_order_relaxed);
  if (!function) {
    function = reinterpret_cast<Function*>(find_symbol(driver_library(), kName.text));
    found.store(function, std::memory_order_relaxed);
  }
  return function ? function(args...) : CUDA_ERROR_NOT_SUPPORTED;
}

void check_driver(CUresult result, const char* function);

// Null if the thread has none.
CUcontext current_context();

// Null if the device has none at the moment.
CUcontext active_primary_context(CUdevice device);

bool is_capturing(CUstream stream);

// Makes a context current, and keeps our calls from breaking another thread's stream capture.
class DriverScope {
 public:
  explicit DriverScope(CUcontext context);
  DriverScope(const DriverScope&) = delete;
  ~DriverScope();

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool pushed_ = false;
};

}  // namespace sluice::share

// Gives the driver's result: CUDA_ERROR_NOT_SUPPORTED if it lacks the function.
#define SLUICE_CU(function, ...) \
  ::sluice::share::call_driver<SLUICE_EXPORTED_NAME(function), decltype(function)>(__VA_ARGS__)

// Throws unless the call succeeds.
#define SLUICE_CU_CHECK(function, ...) \
  ::sluice::share::check_driver(SLUICE_CU(function, __VA_ARGS__), #function)
