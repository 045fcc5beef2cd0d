#pragma once

#include <string>
#include <vector>

#include "gpu/driver.h"
#include "share/runtime/locks.h"

namespace sluice::share {

using gpu::Driver;
using gpu::DriverScope;

struct Gpu {
  Gpu(const Driver& driver, CUdevice device);

  CUdevice device;
  std::string uuid;  // As nvidia-smi writes it. Unlike the index, all processes agree on it.
  size_t memory = 0;
  int sm_count = 0;
  int architecture = 0;  // 90 for sm_90.
  bool under_mps = false;
};

struct Event {
  CUevent handle = nullptr;
  bool timed = false;

  explicit operator bool() const { return handle != nullptr; }
};

// A context of the program's, with the events that we keep in it.
class Context {
 public:
  Context(const Driver& driver, CUcontext handle, const Gpu& gpu)
      : driver(driver), handle(handle), gpu(gpu) {}

  DriverScope enter() const { return {driver, handle}; }
  // No event if the stream refuses it. The program's own call will then say why.
  Event record(CUstream stream, bool timed);
  void recycle(Event event);

  const Driver& driver;
  const CUcontext handle;
  const Gpu& gpu;
  const bool is_primary = driver.active_primary_context(gpu.device) == handle;
  std::atomic<bool> is_gone = false;

 private:
  Event take(bool timed);

  BriefMutex mutex_;
  std::vector<CUevent> spare_[2];
};

}  // namespace sluice::share
