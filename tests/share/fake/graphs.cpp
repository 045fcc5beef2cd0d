// Graphs. An executable runs its nodes one after another, in an order that the edges allow.

#include <algorithm>
#include <map>
#include <set>

#include "fake.h"

struct CUgraphExec_st {
  std::vector<CUgraphNode_st> steps;
};

namespace {

CUgraphExec_st in_order(CUgraph graph);

void visit(CUgraph graph, CUgraphNode node, std::set<CUgraphNode>& seen, CUgraphExec_st& exec) {
  if (!seen.insert(node).second) return;
  for (const auto& [from, to] : graph->edges) {
    if (to == node) visit(graph, from, seen, exec);
  }
  if (!node->child) {
    exec.steps.emplace_back(*node).origin = node;
    return;
  }
  for (const CUgraphNode_st& step : in_order(node->child.get()).steps)
    exec.steps.emplace_back(step).parent = node;
}

CUgraphExec_st in_order(CUgraph graph) {
  CUgraphExec_st exec;
  std::set<CUgraphNode> seen;
  for (CUgraphNode_st& node : graph->nodes) visit(graph, &node, seen, exec);
  return exec;
}

CUresult set_task(CUgraphExec exec, CUgraphNode node, const fake::Task& task) {
  const auto step = std::ranges::find(exec->steps, node, &CUgraphNode_st::origin);
  return step == exec->steps.end() ? CUDA_ERROR_INVALID_VALUE : (step->task = task, CUDA_SUCCESS);
}

std::shared_ptr<CUgraph_st> copy_of(CUgraph graph) {
  CUgraph clone = nullptr;
  cuGraphClone(&clone, graph);
  return std::shared_ptr<CUgraph_st>(clone);
}

}  // namespace

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec exec) { return delete exec, CUDA_SUCCESS; }
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return *type = node->type, CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* parameters) {
  *parameters = node->kernel;
  node->parameters = {&node->arguments};
  return parameters->kernelParams = node->parameters.data(), CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetParams(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* parameters) {
  return *node = fake::kernel_node(*parameters), CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeCopyAttributes(CUgraphNode, CUgraphNode) { return CUDA_SUCCESS; }

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* parameters) {
  *node = &graph->nodes.emplace_back(fake::kernel_node(*parameters));
  for (size_t i = 0; i < count; ++i) graph->edges.emplace_back(after[i], *node);
  return CUDA_SUCCESS;
}

CUresult cuGraphClone(CUgraph* clone, CUgraph graph) {
  FAKE_MAY_FAIL();
  *clone = new CUgraph_st;
  std::map<CUgraphNode, CUgraphNode> copies;
  for (CUgraphNode_st& node : graph->nodes) {
    (copies[&node] = &(*clone)->nodes.emplace_back(node))->origin = &node;
    if (node.child) copies[&node]->child = copy_of(node.child.get());
  }
  for (const auto& [from, to] : graph->edges)
    (*clone)->edges.emplace_back(copies[from], copies[to]);
  return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return *graph = new CUgraph_st, CUDA_SUCCESS; }

CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                                  CUgraph child) {
  (*node = &graph->nodes.emplace_back(CU_GRAPH_NODE_TYPE_GRAPH))->child = copy_of(child);
  return CUDA_SUCCESS;
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* child) {
  return *child = node->child.get(), CUDA_SUCCESS;
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec exec, CUgraphNode node, CUgraph child) {
  const CUgraphExec_st fresh = in_order(child);
  if (std::ranges::count(exec->steps, node, &CUgraphNode_st::parent) != std::ssize(fresh.steps))
    return CUDA_ERROR_INVALID_VALUE;
  auto step = std::ranges::find(exec->steps, node, &CUgraphNode_st::parent);
  for (const CUgraphNode_st& given : fresh.steps) step++->task = given.task;
  return CUDA_SUCCESS;
}

CUresult cuGraphNodeFindInClone(CUgraphNode* found, CUgraphNode original, CUgraph clone) {
  for (CUgraphNode_st& node : clone->nodes) {
    if (node.origin == original) return *found = &node, CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  *count = graph->nodes.size();
  for (size_t i = 0; nodes && i < *count; ++i) nodes[i] = &graph->nodes[i];
  return CUDA_SUCCESS;
}

CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData*,
                         size_t* count) {
  *count = graph->edges.size();
  for (size_t i = 0; from && i < *count; ++i) std::tie(from[i], to[i]) = graph->edges[i];
  return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData*, size_t count) {
  for (size_t i = 0; i < count; ++i) graph->edges.emplace_back(from[i], to[i]);
  return CUDA_SUCCESS;
}

CUresult cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData*, size_t count) {
  for (size_t i = 0; i < count; ++i) std::erase(graph->edges, std::pair(from[i], to[i]));
  return CUDA_SUCCESS;
}

CUresult cuGraphAddBatchMemOpNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                                  size_t count, const CUDA_BATCH_MEM_OP_NODE_PARAMS* parameters) {
  const auto& wait = parameters->paramArray[0].waitValue;
  *node = &graph->nodes.emplace_back(CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
                                     fake::wait_task(wait.address, wait.value, wait.flags));
  for (size_t i = 0; i < count; ++i) graph->edges.emplace_back(after[i], *node);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* exec, CUgraph graph, unsigned long long) {
  return *exec = new CUgraphExec_st(in_order(graph)), CUDA_SUCCESS;
}

CUresult cuGraphExecUpdate(CUgraphExec exec, CUgraph graph, CUgraphExecUpdateResultInfo*) {
  const CUgraphExec_st fresh = in_order(graph);
  if (fresh.steps.size() != exec->steps.size()) return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
  for (size_t i = 0; i < fresh.steps.size(); ++i) exec->steps[i].task = fresh.steps[i].task;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  return set_task(exec, node, fake::kernel_node(*parameters).task);
}

CUresult cuGraphExecBatchMemOpNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                            const CUDA_BATCH_MEM_OP_NODE_PARAMS* parameters) {
  const auto& wait = parameters->paramArray[0].waitValue;
  return set_task(exec, node, fake::wait_task(wait.address, wait.value, wait.flags));
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
  return fake::enqueue(stream, exec->steps);
}
