#pragma once

#include <vector>

#include "graph/graph.h"

namespace sluice::npu {

// Exporters spell rotary embedding as x * cos + concat(-second half, first half) * sin, which is
// one VE command. Gives {x, cos, sin} if the node is that sum, and otherwise nothing.
std::vector<graph::Value> rotary_operands(graph::Value node);

}  // namespace sluice::npu
