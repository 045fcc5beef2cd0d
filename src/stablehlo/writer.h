#pragma once

#include <string>

#include "graph/graph.h"

namespace sluice::stablehlo {

// The text of an MLIR module whose `main` computes a graph of fixed sizes. It is StableHLO, with
// CHLO for functions such as erf. Names are kept as locations, as JAX keeps them. If the constants
// take over 512 MiB, it warns and leaves the large ones out.
std::string write(const graph::Graph& graph);

}  // namespace sluice::stablehlo
