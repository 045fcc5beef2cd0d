#pragma once

#include <numeric>

#include "cmdq/format/hardware.h"
#include "npu/strategy.h"
#include "npu/tile_graph.h"

namespace sluice::npu {

inline int64_t buffer_alignment(const cmdq::Hardware& hardware) {
  return std::lcm<int64_t>(hardware.spm.spm_alignment_bytes, sizeof(float));
}

inline int64_t dram_alignment(const cmdq::Hardware& hardware) {
  return std::lcm<int64_t>(hardware.dma.alignment_bytes, sizeof(float));
}

// One stay of a buffer in SPM, from one entry to another, both included.
struct Placement {
  BufferId buffer;
  int32_t bank;
  int64_t offset, bytes;
  cmdq::EntryId first, last;
};

struct SpmAllocation {
  std::deque<cmdq::Entry> entries;  // The tiles with real addresses, and spills between them.
  std::vector<Placement> placements;
  int64_t dram_bytes = 0;
};

// Gives each buffer a bank and an offset, walking the tiles in order as a register allocator does.
// It sets memory aside early for weights, and leaves freed memory alone for a while, so that loads
// overlap with arithmetic. When SPM is full it spills what is needed last.
class SpmAllocator {
 public:
  SpmAllocator(const cmdq::Hardware& hardware, const Strategy& strategy)
      : hardware_(hardware), strategy_(strategy) {}

  // An InputError that names the layer if one command's operands don't fit together.
  SpmAllocation run(const Ir& ir, const TileGraph& graph) const;

 private:
  const cmdq::Hardware& hardware_;
  const Strategy& strategy_;
};

}  // namespace sluice::npu
