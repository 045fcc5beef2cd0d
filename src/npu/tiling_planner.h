#pragma once

#include "npu/cost_model.h"
#include "npu/strategy.h"
#include "npu/tile_graph.h"

namespace sluice::npu {

// Cuts each layer into commands that fit SPM, and fixes their order. Fused layers run interleaved,
// each tile as soon as its inputs exist, so that what passes between them is short-lived.
class TilingPlanner {
 public:
  TilingPlanner(const CostModel& costs, const Strategy& strategy)
      : costs_(costs), strategy_(strategy) {}

  // Activations that need a place in DRAM get one from `dram_base` on.
  TileGraph run(const Ir& ir, int64_t dram_base) const;

 private:
  std::vector<int> fusion_groups(const Ir& ir) const;
  std::vector<bool> tensors_through_dram(const Ir& ir, const std::vector<int>& groups) const;
  TileGraph cut_and_order(const Ir& ir, const std::vector<int>& groups,
                          const std::vector<bool>& through_dram, int64_t dram_base) const;
  int64_t most_resident_bytes() const;

  const CostModel& costs_;
  const Strategy& strategy_;
};

}  // namespace sluice::npu
