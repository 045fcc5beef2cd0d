#pragma once

#include "cmdq/simulator/machine.h"

namespace sluice::npu {

// The model's outputs: runs the program's main queue on its machine, and then its epilogue.
cmdq::NamedTensors run_model(const cmdq::Program& program, cmdq::Machine& machine,
                             const cmdq::NamedTensors& inputs);

}  // namespace sluice::npu
