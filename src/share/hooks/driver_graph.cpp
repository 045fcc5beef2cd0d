// Graphs: each change to an executable graph is repeated on its gated twin.

#include "share/hooks/hook.h"

namespace sluice::share {
namespace {

constexpr auto instantiate = [](auto next, CUgraphExec* exec, CUgraph graph, auto... rest) {
  const CUresult result = next(exec, graph, rest...);
  attempt([&](Process& process) {
    if (Client* client = result ? nullptr : process.own_client()) {
      process.twins().add(*exec, graph, *client, process.context(driver().current_context()));
    }
  });
  return result;
};

constexpr auto launch_graph = [](auto next, CUgraphExec exec, CUstream stream) {
  return schedule(GraphLaunch{exec, next.stream(stream), next.function});
};

constexpr auto destroy_graph = [](auto next, CUgraphExec exec) {
  attempt([&](Process& process) {
    process.twins().drop(exec);
    for (Client* client : process.clients()) client->profiler.forget({Kind::kGraph, exec});
  });
  return next(exec);
};

CUresult mirror(CUresult result, CUgraphExec exec, const std::function<void(GatedGraph&)>& change) {
  if (!result) attempt([&](Process& process) { process.twins().mirror(exec, change); });
  return result;
}

constexpr auto update_graph = [](auto next, CUgraphExec exec, CUgraph graph, auto... report) {
  return mirror(next(exec, graph, report...), exec, [&](GatedGraph& twin) { twin.update(graph); });
};

constexpr auto update_node = [](auto next, CUgraphExec exec, CUgraphNode node, auto... change) {
  return mirror(next(exec, node, change...), exec, [&](GatedGraph& twin) {
    driver().check(next(twin.exec(), twin.twin_of(node), change...), next.name);
  });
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
