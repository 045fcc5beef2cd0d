#pragma once

#include "graph/graph.h"

namespace sluice::npu {

// Spells out what the NPU has no command for in terms of what it has. Afterwards every Quantize
// feeds only Dequantizes that undo it, with one scale for the tensor. What depends on no input is
// left as it is, for the compiler to evaluate.
graph::Graph legalize(const graph::Graph& graph);

}  // namespace sluice::npu
