#pragma once

#include "graph/graph.h"
#include "npu/ir.h"

namespace sluice::npu {

// Turns a legalized graph of fixed sizes into layers. Views and constants need none, and ReLU and
// clipping join the layer before them.
class IrBuilder {
 public:
  // With `cache_tokens`, the graph is a decoder's step, whose attention runs over a KV cache.
  explicit IrBuilder(int64_t cache_tokens = 0) : cache_tokens_(cache_tokens) {}

  // An UnsupportedError lists every node that the NPU can't run.
  Ir run(const graph::Graph& graph, std::string name) const;

 private:
  int64_t cache_tokens_;
};

}  // namespace sluice::npu
