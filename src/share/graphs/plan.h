#pragma once

#include "share/slicing/split.h"

// Where the gates and the slices of a graph go.
namespace sluice::share {

struct GraphNode {
  CUgraphNode handle = nullptr;
  std::vector<size_t> after;
  std::vector<size_t> before;
  std::vector<CUgraphEdgeData> edges;  // From each of `after`.
};

// These two are in the driver's order.
std::vector<CUgraphNode> nodes_of(const Driver& driver, CUgraph graph);
std::vector<GraphNode> topology_of(const Driver& driver, CUgraph graph);
// The node's own, and not a copy.
CUgraph child_of(const Driver& driver, CUgraphNode node);

KernelLaunch launch_of(const CUDA_KERNEL_NODE_PARAMS& kernel);
// Those of a kernel node's attributes that could keep it whole.
std::array<CUlaunchAttribute, 2> attributes_of(const Driver& driver, CUgraphNode node);

struct NodePlan;
using GraphPlan = std::vector<NodePlan>;  // By node.

struct NodePlan {
  std::optional<WorkClass> gate;  // In front of it.
  GridCut cut;
  CUfunction function = nullptr;  // The kernel that the cut is for.
  WorkClass slice_gate = kBrief;
  GraphPlan child;

  bool reshapes() const { return cut.blocks > 0 || !child.empty(); }
};

// Unless it `reshapes`, it cuts no kernel and enters no child graph.
GraphPlan plan_graph(CUgraph graph, Client& client, const Context& context, bool reshapes);

}  // namespace sluice::share
