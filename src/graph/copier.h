#pragma once

#include "graph/transform.h"

namespace sluice::graph {

// Copies a graph node by node, for passes that skip, change or reorder nodes. Inputs must keep
// their order, and a node must come after its operands.
class Copier {
 public:
  explicit Copier(const Graph& from) : from_(from), copies_(from.nodes().size()) {}

  void copy_symbols();
  void copy(const Node& node, const Rebuilder& rebuilder = nullptr);
  // What stands for `original` in the new graph.
  Value operator[](Value original) const { return copies_[original->id]; }
  // Copies the outputs, and gives the new graph.
  Graph finish(const std::function<void(Output&)>& adjust = nullptr);

 private:
  const Graph& from_;
  Graph into_;
  std::vector<Value> copies_;
};

}  // namespace sluice::graph
