#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "share/engine/driver.h"
#include "share/engine/enclosure.h"

namespace sluice::share {

struct Gpu {
  explicit Gpu(CUdevice device);

  CUdevice device;
  std::string uuid;  // As nvidia-smi writes it. Unlike the index, all processes agree on it.
  int sm_count = 0;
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
  Context(CUcontext handle, const Gpu& gpu) : handle(handle), gpu(gpu) {}

  // No event if the stream refuses it. The program's own call will then say why.
  Event record(CUstream stream, bool timed);
  void recycle(Event event);

  const CUcontext handle;
  const Gpu& gpu;
  Enclosure enclosure{*this};

 private:
  Event take(bool timed);

  std::mutex mutex_;
  std::vector<CUevent> spare_[2];
};

}  // namespace sluice::share
