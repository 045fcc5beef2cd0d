#pragma once

#include "graph/graph.h"

namespace sluice::onnx {

// The Attention that the MatMul `product` finishes, or null if it is not softmax(q k') v.
graph::Value as_attention(graph::Value product);

}  // namespace sluice::onnx
