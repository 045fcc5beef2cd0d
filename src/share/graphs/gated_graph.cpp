#include "share/graphs/gated_graph.h"

namespace sluice::share {
namespace {

CUDA_KERNEL_NODE_PARAMS node_of(const KernelLaunch& launch) {
  const auto &grid = launch.grid, &block = launch.block;
  return {launch.function,     grid[0],          grid[1], grid[2], block[0], block[1], block[2],
          launch.shared_bytes, launch.parameters};
}

GridSlices slices_of(const CUDA_KERNEL_NODE_PARAMS& kernel, const NodePlan& plan) {
  const KernelLaunch launch = launch_of(kernel);
  if (launch.function != plan.function || why_launch_stays_whole(launch))
    fail<Error>("a kernel that was cut has changed");
  return {launch, *plan.cut.entry->copy, plan.cut.blocks};
}

struct GateNode {
  GateNode(CUcontext context, CUdeviceptr word, WorkClass work) : parameters{context, 1, &wait, 0} {
    wait.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    wait.waitValue.address = word;
    wait.waitValue.value = work;
    wait.waitValue.flags = CU_STREAM_WAIT_VALUE_AND;
  }

  CUstreamBatchMemOpParams wait{};
  CUDA_BATCH_MEM_OP_NODE_PARAMS parameters;
};

}  // namespace

GatedGraph::GatedGraph(CUgraph graph, cuuint64_t flags, Client& client, const Context& context,
                       CUdeviceptr word, bool reshapes)
    : context_(context),
      word_(word),
      graph_(clone(graph)),
      plan_(plan_graph(graph_.get(), client, context, reshapes)) {
  find_twins(graph, graph_.get());
  apply_plan(graph_.get(), plan_, edits_);
  for (const auto& [node, work] : edits_.gates) classes_ |= work;

  CUgraphExec exec = nullptr;
  driver_.cuGraphInstantiateWithFlags.checked(&exec, graph_.get(), flags);
  exec_.reset(exec);
}

GatedGraph::Graph GatedGraph::clone(CUgraph graph) const {
  CUgraph copy = nullptr;
  driver_.cuGraphClone.checked(&copy, graph);
  return {copy, {&context_}};
}

void GatedGraph::find_twins(CUgraph graph, CUgraph copy) {
  for (CUgraphNode node : nodes_of(driver_, graph)) {
    CUgraphNode twin = nullptr;
    CUgraphNodeType type{};
    if (driver_.cuGraphNodeFindInClone(&twin, node, copy) != CUDA_SUCCESS) continue;
    twins_[node] = twin;
    driver_.cuGraphNodeGetType.checked(node, &type);
    if (type == CU_GRAPH_NODE_TYPE_GRAPH)
      find_twins(child_of(driver_, node), child_of(driver_, twin));
  }
}

void GatedGraph::apply_plan(CUgraph graph, const GraphPlan& plan, Edits& edits) const {
  const std::vector<GraphNode> nodes = topology_of(driver_, graph);
  if (nodes.size() != plan.size()) fail<Error>("the graph's shape has changed");
  for (size_t i = 0; i < nodes.size(); ++i) {
    const NodePlan& step = plan[i];
    CUgraphNode node = nodes[i].handle;
    if (step.reshapes()) edits.reshaped[node].plan = &step;
    if (!step.child.empty()) apply_plan(child_of(driver_, node), step.child, edits);
    if (!step.gate && !step.cut.blocks) continue;

    // What comes in front takes over the node's edges. A programmatic one joins only kernels, so it
    // becomes an ordinary one, which waits for more.
    std::vector<CUgraphNode> last;
    for (size_t edge = 0; edge < nodes[i].after.size(); ++edge) {
      CUgraphNode source = nodes[nodes[i].after[edge]].handle;
      driver_.cuGraphRemoveDependencies.checked(graph, &source, &node, &nodes[i].edges[edge], 1);
      if (!std::ranges::count(last, source)) last.push_back(source);
    }
    const auto append = [&](const auto& add, const auto& parameters) {
      CUgraphNode added = nullptr;
      add.checked(&added, graph, last.data(), last.size(), &parameters);
      return (last = {added}).front();
    };
    const auto append_gate = [&](WorkClass work) {
      edits.gates.emplace_back(append(driver_.cuGraphAddBatchMemOpNode,
                                      GateNode(context_.handle, word_, work).parameters),
                               work);
    };

    if (step.gate) append_gate(*step.gate);
    if (step.cut.blocks) {
      CUDA_KERNEL_NODE_PARAMS kernel{};
      driver_.cuGraphKernelNodeGetParams.checked(node, &kernel);
      KernelLaunch launch = launch_of(kernel);
      auto attributes = attributes_of(driver_, node);
      launch.attributes = attributes;
      if (const char* reason = why_launch_stays_whole(launch)) fail<Error>("{}", reason);
      GridSlices slices = slices_of(kernel, step);
      std::vector<CUgraphNode>& added = edits.reshaped[node].slices;
      for (int64_t index = 0; index + 1 < slices.count(); ++index) {
        added.push_back(append(driver_.cuGraphAddKernelNode, node_of(slices.slice(index))));
        driver_.cuGraphKernelNodeCopyAttributes.checked(added.back(), node);
        append_gate(step.slice_gate);
      }
      // The node itself is the last slice, and so keeps the edges that leave it.
      added.push_back(node);
      kernel = node_of(slices.slice(slices.count() - 1));
      driver_.cuGraphKernelNodeSetParams.checked(node, &kernel);
    }
    for (CUgraphNode source : last)
      driver_.cuGraphAddDependencies.checked(graph, &source, &node, nullptr, 1);
  }
}

GatedGraph::Graph GatedGraph::gated_clone(CUgraph graph, const GraphPlan& plan) const {
  Graph gated = clone(graph);
  Edits edits;
  apply_plan(gated.get(), plan, edits);
  return gated;
}

CUgraphNode GatedGraph::twin_of(CUgraphNode node) const {
  CUgraphNode twin = twins_.at(node);
  if (edits_.reshaped.contains(twin)) fail<Error>("a node that was reshaped has changed");
  return twin;
}

void GatedGraph::update(CUgraph graph) {
  CUgraphExecUpdateResultInfo result{};
  driver_.cuGraphExecUpdate.checked(exec(), gated_clone(graph, plan_).get(), &result);
}

void GatedGraph::update(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* kernel) {
  const auto found = edits_.reshaped.find(twins_.at(node));
  if (found == edits_.reshaped.end())
    return driver_.cuGraphExecKernelNodeSetParams.checked(exec(), twin_of(node), kernel);
  const auto& [plan, nodes] = found->second;
  GridSlices slices = slices_of(*kernel, *plan);
  if (slices.count() != std::ssize(nodes)) fail<Error>("a kernel that was cut has another grid");
  for (int64_t index = 0; index < slices.count(); ++index) {
    const CUDA_KERNEL_NODE_PARAMS slice = node_of(slices.slice(index));
    driver_.cuGraphExecKernelNodeSetParams.checked(exec(), nodes[index], &slice);
  }
}

void GatedGraph::update(CUgraphNode node, CUgraph child) {
  CUgraphNode twin = twins_.at(node);
  const auto found = edits_.reshaped.find(twin);
  if (found == edits_.reshaped.end())
    return driver_.cuGraphExecChildGraphNodeSetParams.checked(exec(), twin, child);
  const Graph gated = gated_clone(child, found->second.plan->child);
  driver_.cuGraphExecChildGraphNodeSetParams.checked(exec(), twin, gated.get());
}

void GatedGraph::wait_on(CUdeviceptr word) {
  if (std::exchange(word_, word) == word) return;
  for (const auto& [node, work] : edits_.gates) {
    const GateNode wait(context_.handle, word, work);
    driver_.cuGraphExecBatchMemOpNodeSetParams.checked(exec(), node, &wait.parameters);
  }
}

}  // namespace sluice::share
