#pragma once

#include "graph/graph.h"

namespace sluice::stablehlo {

// The graph in ops that are one StableHLO op each, or a few: primitives, products, convolutions,
// pools, Take, and Scatter into a vector. No index is negative.
graph::Graph lower(const graph::Graph& graph);

}  // namespace sluice::stablehlo
