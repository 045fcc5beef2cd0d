#pragma once

#include "graph/graph.h"
#include "npu/import/decoder.h"
#include "npu/ir.h"

namespace sluice::npu {

// Turns a legalized graph of fixed sizes into layers. Views and constants need none, and ReLU and
// clipping join the layer before them.
class IrBuilder {
 public:
  // With `cache_tokens`, the graph is a decoder's step, whose causal attention runs over a KV
  // cache.
  explicit IrBuilder(int64_t cache_tokens = 0, TraitsByName traits = {})
      : cache_tokens_(cache_tokens), traits_(std::move(traits)) {}

  Ir run(const graph::Graph& graph, std::string name) const;

 private:
  int64_t cache_tokens_;
  TraitsByName traits_;
};

// The nodes of a legalized graph that no command computes. They become calls to the host.
std::vector<graph::Value> host_nodes(const graph::Graph& graph);

}  // namespace sluice::npu
