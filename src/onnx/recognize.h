#pragma once

#include "graph/graph.h"

// Exporters spell out layers that a back end wants whole. Both passes expect a cleaned-up graph.
namespace sluice::onnx {

// Finds layer norm, RMS norm, GELU, SiLU and attention. A recognised attention gives zeros for a
// query whose keys are all masked with minus infinity, where a bare softmax gives NaN.
// Log-softmax, whole or spelled out, gets a formula that is accurate near zero.
graph::Graph recognize_layers(const graph::Graph& graph);

// Moves constant biases and batch norms into the products and convolutions before them.
graph::Graph fold_into_products(const graph::Graph& graph);

}  // namespace sluice::onnx
