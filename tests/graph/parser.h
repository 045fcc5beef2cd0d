#pragma once

#include <string_view>

#include "graph/graph.h"

namespace sluice::graph {

// Reads what to_string() prints, so that a test of a pass can be text. The text leaves out a large
// constant's elements, which is an error here, and a call's strides, which become row-major.
Graph parse_graph(std::string_view text);

}  // namespace sluice::graph
