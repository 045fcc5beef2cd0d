#pragma once

#include <unordered_map>

#include "share/graphs/plan.h"

namespace sluice::share {

// The twin of one of the program's executable graphs, with gates between its nodes, so that it can
// yield midway. If it `reshapes`, child graphs get gates too, and each long kernel becomes a chain
// of slices with gates between them. The program never sees it.
class GatedGraph {
 public:
  // Throws if the graph can't be cloned or takes no gates, as with memory or conditional nodes.
  GatedGraph(CUgraph graph, cuuint64_t flags, Client& client, const Context& context,
             CUdeviceptr word, bool reshapes);

  bool is_reshaped() const { return !edits_.reshaped.empty(); }
  CUgraphExec exec() const { return exec_.get(); }
  // The classes that its gates wait for.
  Mask classes() const { return classes_; }
  // Throws for a node that is not from the graph that was instantiated, or that is reshaped.
  CUgraphNode twin_of(CUgraphNode node) const;
  // These mirror the program's changes: to all of it, to a kernel and to a child graph.
  void update(CUgraph graph);
  void update(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* kernel);
  void update(CUgraphNode node, CUgraph child);
  // Makes its gates wait on that word from the next launch on.
  void wait_on(CUdeviceptr word);

 private:
  struct Destroy {
    const Context* context;
    void operator()(CUgraph graph) const { context->driver.cuGraphDestroy(graph); }
    void operator()(CUgraphExec exec) const {
      if (!context->is_gone) context->driver.cuGraphExecDestroy(exec);
    }
  };
  using Graph = std::unique_ptr<CUgraph_st, Destroy>;

  // What a plan has done to a graph.
  struct Edits {
    struct Reshaped {
      const NodePlan* plan;
      std::vector<CUgraphNode> slices;
    };
    std::vector<std::pair<CUgraphNode, WorkClass>> gates;
    std::unordered_map<CUgraphNode, Reshaped> reshaped;
  };

  Graph clone(CUgraph graph) const;
  void find_twins(CUgraph graph, CUgraph copy);
  void apply_plan(CUgraph graph, const GraphPlan& plan, Edits& edits) const;
  Graph gated_clone(CUgraph graph, const GraphPlan& plan) const;

  const Context& context_;
  const Driver& driver_ = context_.driver;
  CUdeviceptr word_;
  Mask classes_ = 0;
  Graph graph_;
  GraphPlan plan_;
  Edits edits_;
  std::unique_ptr<CUgraphExec_st, Destroy> exec_{nullptr, {&context_}};
  std::unordered_map<CUgraphNode, CUgraphNode> twins_;
};

}  // namespace sluice::share
