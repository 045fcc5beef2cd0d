// Graphs: each change to an executable graph is repeated on its gated twin.

#include "share/engine/graph_twins.h"
#include "share/intercept/hook.h"

namespace sluice::share {
namespace {

constexpr auto instantiate = [](auto next, CUgraphExec* exec, CUgraph graph, auto... rest) {
  const CUresult result = next(exec, graph, rest...);
  if (result != CUDA_SUCCESS) return result;
  cuuint64_t flags = 0;
  SLUICE_CU(cuGraphExecGetFlags, *exec, &flags);
  add_twin(*exec, graph, flags);
  return result;
};

constexpr auto launch_graph = [](auto next, CUgraphExec exec, CUstream stream) {
  stream = next.stream(stream);
  CUgraphExec chosen = choose_exec(exec, stream);
  const Work work{.kind = Kind::kGraph, .handle = exec, .gates_itself = chosen != exec};
  return submit(work, stream, [&](CUstream on) { return next(chosen, on); });
};

constexpr auto destroy_graph = [](auto next, CUgraphExec exec) {
  drop_twin(exec);
  return next(exec);
};

constexpr auto update_graph = [](auto next, CUgraphExec exec, CUgraph graph, auto... report) {
  const CUresult result = next(exec, graph, report...);
  if (result == CUDA_SUCCESS) mirror_on_twin(exec, [&](GatedGraph& twin) { twin.update(graph); });
  return result;
};

constexpr auto update_node = [](auto next, CUgraphExec exec, CUgraphNode node, auto... change) {
  const CUresult result = next(exec, node, change...);
  if (result != CUDA_SUCCESS) return result;
  mirror_on_twin(exec, [&](GatedGraph& twin) {
    check_driver(next(twin.exec(), twin.twin_of(node), change...), next.name);
  });
  return result;
};

using InstantiateWithLog = CUresult(CUgraphExec*, CUgraph, CUgraphNode*, char*, size_t);
using FirstUpdate = CUresult(CUgraphExec, CUgraph, CUgraphNode*, CUgraphExecUpdateResult*);
using FirstKernelUpdate = CUresult(CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS_v1*);

}  // namespace

SLUICE_HOOK(cuGraphInstantiateWithFlags, instantiate);
SLUICE_HOOK_BOTH(cuGraphInstantiateWithParams, _ptsz, instantiate);
SLUICE_HOOK_AS(cuGraphInstantiate, InstantiateWithLog, instantiate);
SLUICE_HOOK_AS(cuGraphInstantiate_v2, InstantiateWithLog, instantiate);
SLUICE_HOOK_BOTH(cuGraphLaunch, _ptsz, launch_graph);
SLUICE_HOOK(cuGraphExecDestroy, destroy_graph);

SLUICE_HOOK(cuGraphExecUpdate_v2, update_graph);
SLUICE_HOOK_AS(cuGraphExecUpdate, FirstUpdate, update_graph);
SLUICE_HOOK(cuGraphExecKernelNodeSetParams_v2, update_node);
SLUICE_HOOK_AS(cuGraphExecKernelNodeSetParams, FirstKernelUpdate, update_node);
SLUICE_HOOK(cuGraphExecNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecMemcpyNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecMemsetNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecHostNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecChildGraphNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecBatchMemOpNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecEventRecordNodeSetEvent, update_node);
SLUICE_HOOK(cuGraphExecEventWaitNodeSetEvent, update_node);
SLUICE_HOOK(cuGraphExecExternalSemaphoresSignalNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecExternalSemaphoresWaitNodeSetParams, update_node);
SLUICE_HOOK(cuGraphNodeSetEnabled, update_node);

}  // namespace sluice::share
