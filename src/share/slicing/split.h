#pragma once

#include "share/runtime/client.h"
#include "share/slicing/kernel_copies.h"

// Whether a long launch runs as several, with gates between them. Libraries' calls are in slicer.h.
namespace sluice::share {

// How to cut a kernel, or why not.
struct GridCut {
  std::shared_ptr<const KernelCopies::Entry> entry;
  int64_t blocks = 0;  // Of a slice. Zero leaves it whole.
  const char* why_whole = nullptr;
};

// For a kernel that takes `whole`, of which the GPU holds `wave` blocks at once.
GridCut cut_grid(const KernelLaunch& launch, Nanos whole, int64_t wave, Nanos slice, Client& client,
                 const Context& context, bool waits);

// Issues one of them.
struct Slices {
  int64_t count = 0;
  std::function<CUresult(int64_t index)> issue;
};

// None if the launch is to run whole. The ticket is then told why, if it is long.
Slices split(const KernelLaunch& launch, Ticket& ticket);
Slices split(const Transfer& transfer, Ticket& ticket);
inline Slices split(const GraphLaunch&, Ticket&) { return {}; }

}  // namespace sluice::share
