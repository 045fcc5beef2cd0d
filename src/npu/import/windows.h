#pragma once

#include <span>

#include "graph/graph.h"

// The NPU slides windows over two axes. These spell out the others in such terms, with no MAC that
// the model does not ask for. `in` are the node's operands in the graph that is being built.
namespace sluice::npu {

// A 1-D window is a 2-D one over an image of one row.
graph::Value on_one_row(const graph::Node& node, std::span<const graph::Value> in);

// A window of three or more axes, with its first one folded into the batch.
graph::Value with_depth_in_batch(const graph::Node& node, std::span<const graph::Value> in);

// Outputs that lie a stride apart meet the same taps, so each such phase is a convolution. Null if
// there are too many.
graph::Value transposed_by_phases(const graph::Node& node, std::span<const graph::Value> in);

}  // namespace sluice::npu
