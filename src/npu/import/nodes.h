#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"

// Facts about the nodes of a graph that several passes want.
namespace sluice::npu {

// By node id: whether it depends on no input.
std::vector<bool> constant_nodes(const graph::Graph& graph);

// By node id: a key for its statistics that is the same at any input size. A node that only repeats
// or picks elements has its operand's.
std::vector<std::string> statistic_keys(const graph::Graph& graph);

// By node id: the axis that a convolution or pool further on takes for its channels, or -1.
std::vector<int> channel_axes(const graph::Graph& graph);

// Evaluates single nodes and what they depend on, each once.
class NodeEvaluator {
 public:
  void bind(graph::Value input, Tensor value) { known_[input->id] = std::move(value); }
  // An UnsupportedError if the node depends on an input that is not bound.
  Tensor operator()(graph::Value node);

 private:
  std::unordered_map<int, Tensor> known_;
};

}  // namespace sluice::npu
