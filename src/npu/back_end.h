#pragma once

#include "npu/cmdq_generator.h"

namespace sluice::npu {

// What the passes after quantization make of one IR.
struct Plan {
  TileGraph tiles;
  SpmAllocation allocation;
  Schedule schedule;
};

// One IR, and all else that those passes need but a strategy.
struct BackEnd {
  const Ir& ir;
  CostModel costs;
  int64_t dram_base;
  int64_t position;  // Where in its cache a decoder's queue is tuned to run.

  Plan plan(const Strategy& strategy) const;
  cmdq::Phase generate(const Plan& plan) const;
};

}  // namespace sluice::npu
