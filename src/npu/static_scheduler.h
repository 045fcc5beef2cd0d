#pragma once

#include "npu/cost_model.h"
#include "npu/spm_allocator.h"

namespace sluice::npu {

struct Schedule {
  struct Slot {
    std::vector<cmdq::EntryId> deps;
    int32_t unit = 0;            // Which TE or VE.
    int64_t start = 0, end = 0;  // As the cost model expects.
  };
  std::vector<Slot> slots;  // By entry of the allocation.
  int64_t cycles = 0;
};

// Adds an edge for every hazard, reuse of memory included. Then plays the queue through on the cost
// model, and gives each command to whichever engine of its kind is idle when it becomes ready.
class StaticScheduler {
 public:
  StaticScheduler(const CostModel& costs, const Strategy& strategy)
      : costs_(costs), strategy_(strategy) {}

  // A decoder's engines are dealt for a run at `position`.
  Schedule run(const Ir& ir, const SpmAllocation& allocation, int64_t position) const;

 private:
  const CostModel& costs_;
  const Strategy& strategy_;
};

}  // namespace sluice::npu
