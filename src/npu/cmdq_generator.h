#pragma once

#include "cmdq/format/program.h"
#include "npu/static_scheduler.h"

namespace sluice::npu {

// Writes the scheduled entries as a queue that ends in END, with its layers' roofline terms and the
// places of the model's inputs and outputs. It never reorders.
class CmdqGenerator {
 public:
  static cmdq::Phase run(const Ir& ir, const TileGraph& graph, const SpmAllocation& allocation,
                         const Schedule& schedule);
};

}  // namespace sluice::npu
