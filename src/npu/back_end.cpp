#include "npu/back_end.h"

#include "npu/tiling_planner.h"

namespace sluice::npu {

Plan BackEnd::plan(const Strategy& strategy) const {
  Plan plan;
  plan.tiles = TilingPlanner(costs, strategy).run(ir, dram_base);
  plan.allocation = SpmAllocator(costs.hardware(), strategy).run(ir, plan.tiles);
  plan.schedule = StaticScheduler(costs, strategy).run(ir, plan.allocation, position);
  return plan;
}

cmdq::Phase BackEnd::generate(const Plan& plan) const {
  return CmdqGenerator::run(ir, plan.tiles, plan.allocation, plan.schedule);
}

}  // namespace sluice::npu
