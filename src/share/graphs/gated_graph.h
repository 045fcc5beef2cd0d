#pragma once

#include <unordered_map>

#include "share/slicing/split.h"

namespace sluice::share {

// The twin of one of the program's executable graphs, with gates between its nodes, so that it can
// yield midway. If it `cuts`, each long kernel becomes a chain of slices, with gates between them.
// The program never sees it.
class GatedGraph {
 public:
  // Throws if the graph can't be cloned or takes no gates, as with memory or conditional nodes.
  GatedGraph(CUgraph graph, cuuint64_t flags, Client& client, const Context& context,
             CUdeviceptr word, bool cuts);

  bool has_cuts() const;
  CUgraphExec exec() const { return exec_.get(); }
  // The classes that its gates wait for.
  Mask classes() const { return classes_; }
  // Throws for a node that is not from the graph that was instantiated, or that has been cut.
  CUgraphNode twin_of(CUgraphNode node) const { return twins_.at(node); }
  // Mirrors cuGraphExecUpdate.
  void update(CUgraph graph);
  // Makes its gates wait on that word from the next launch on.
  void wait_on(CUdeviceptr word);

  // What happens at one of the program's nodes.
  struct Step {
    std::optional<WorkClass> gate;  // In front of it.
    GridCut cut;
    CUfunction function = nullptr;  // The kernel that the cut is for.
    WorkClass slice_gate = kBrief;
  };

 private:
  struct Destroy {
    const Context* context;
    void operator()(CUgraph graph) const { context->driver.cuGraphDestroy(graph); }
    void operator()(CUgraphExec exec) const {
      if (!context->is_gone) context->driver.cuGraphExecDestroy(exec);
    }
  };
  using Graph = std::unique_ptr<CUgraph_st, Destroy>;

  Graph clone(CUgraph graph) const;
  std::vector<std::pair<CUgraphNode, WorkClass>> apply_plan(CUgraph graph) const;

  const Context& context_;
  const Driver& driver_ = context_.driver;
  CUdeviceptr word_;
  Mask classes_ = 0;
  Graph graph_;
  std::vector<Step> plan_;  // In the driver's order of the nodes.
  std::vector<std::pair<CUgraphNode, WorkClass>> gates_;
  std::unique_ptr<CUgraphExec_st, Destroy> exec_{nullptr, {&context_}};
  std::unordered_map<CUgraphNode, CUgraphNode> twins_;
};

}  // namespace sluice::share
