#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "share/engine/driver.h"

// The device memory that a client holds on each GPU, over all its processes, against its cap.
// None of these throws.
namespace sluice::share {

// Memory as the program names it. A pointer and a handle may have the same value.
struct Allocation {
  enum Space : uint8_t { kPointer, kHandle };
  Space space;
  uint64_t name;

  auto operator<=>(const Allocation&) const = default;
};

struct Request {
  size_t bytes;
  std::optional<CUdevice> device;  // By default, the current one.
  bool is_pooled = false;
};

// CUDA's out-of-memory error if the cap forbids it, or else what `allocate` gives.
// On success `allocate` names the allocation, and may correct its size.
CUresult allocate_within_cap(Request request,
                             const std::function<CUresult(Allocation&, size_t&)>& allocate);

// Physical memory lasts while it has a handle or a mapping.
void note_retained(Allocation handle);
void note_mapped(CUdeviceptr address, Allocation handle);
void note_unmapped(CUdeviceptr address, size_t bytes);
void note_freed(Allocation allocation);
void note_context_gone(CUcontext context);

// Corrects what cuMemGetInfo says.
void apply_cap(size_t* free, size_t* total);

}  // namespace sluice::share
