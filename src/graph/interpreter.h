#pragma once

#include <functional>

#include "graph/graph.h"

// The meaning of the IR, and the oracle for every back end. Tensors here are dense and row-major,
// whatever strides the graph names. An op of the host's is an UnsupportedError.
namespace sluice::graph {

// What `node` gives for these operands.
Tensor evaluate(const Node& node, std::span<const Tensor> operands,
                std::span<const int64_t> symbols = {});

using Observer = std::function<void(const Node& node, const Tensor& result)>;

// The graph's outputs. Symbols are bound by the inputs' shapes unless they are given. `observer`
// sees every node's result, each of which is freed after its last use.
std::vector<Tensor> interpret(const Graph& graph, std::span<const Tensor> inputs,
                              const Observer& observer = nullptr,
                              std::span<const int64_t> symbols = {});

}  // namespace sluice::graph
