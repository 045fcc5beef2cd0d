#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "share/engine/client.h"

namespace sluice::share {

// The twin of one of the program's executable graphs, with gates between its nodes, so that it can
// yield midway. The program never sees it.
class GatedGraph {
 public:
  // Throws if the graph can't be cloned or takes no gates, as with memory or conditional nodes.
  GatedGraph(CUgraph graph, cuuint64_t flags, Client& client, const Context& context,
             CUdeviceptr gate);
  GatedGraph(const GatedGraph&) = delete;

  CUgraphExec exec() const { return exec_.get(); }
  CUdeviceptr gate() const { return gate_; }
  // Throws for a node that is not from the graph that was instantiated.
  CUgraphNode twin_of(CUgraphNode node) const { return twins_.at(node); }
  // Mirrors cuGraphExecUpdate.
  void update(CUgraph graph);

 private:
  struct Destroy {
    void operator()(CUgraph graph) const { SLUICE_CU(cuGraphDestroy, graph); }
    void operator()(CUgraphExec exec) const { SLUICE_CU(cuGraphExecDestroy, exec); }
  };
  using Graph = std::unique_ptr<CUgraph_st, Destroy>;

  static Graph clone(CUgraph graph);

  CUcontext context_;
  CUdeviceptr gate_;
  std::vector<std::optional<WorkClass>> gates_;  // In front of each node, in the driver's order.
  Graph graph_;
  std::unique_ptr<CUgraphExec_st, Destroy> exec_;
  std::unordered_map<CUgraphNode, CUgraphNode> twins_;
};

}  // namespace sluice::share
