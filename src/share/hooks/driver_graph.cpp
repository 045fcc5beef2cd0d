// Graphs: each change to an executable graph is repeated on its gated twin.

#include "share/hooks/hook.h"

namespace sluice::share {
namespace {

void note_footprint(Process& process, CUgraphExec exec, CUgraph graph) {
  if (process.settings.watches_memory())
    process.memory.ledger.note_graph(exec, footprint(driver(), graph));
}

constexpr auto instantiate = [](auto next, CUgraphExec* exec, CUgraph graph, auto... rest) {
  const auto instantiate_both = [&] {
    const CUresult result = next(exec, graph, rest...);
    attempt([&](Process& process) {
      if (Client* client = result ? nullptr : process.own_client()) {
        process.twins().add(*exec, graph, *client, process.context(driver().current_context()));
        note_footprint(process, *exec, graph);
      }
    });
    return result;
  };
  return with_room([&] { return while_resident(instantiate_both); });
};

// An upload, too, maps the memory of a graph's allocations.
CUresult charge_graph(CUgraphExec exec, const auto& call) {
  const bool is_watched =
      attempt([](Process& process) { return process.settings.watches_memory(); });
  Client* client = is_watched ? own_client() : nullptr;
  return client ? memory()->ledger.charge_graph(*client, exec, call) : call();
}

constexpr auto launch_graph = [](auto next, CUgraphExec exec, CUstream stream) {
  return charge_graph(
      exec, [&] { return schedule(GraphLaunch{exec, next.stream(stream), next.function}); });
};

constexpr auto upload_graph = [](auto next, CUgraphExec exec, CUstream stream) {
  return charge_graph(exec, [&] { return resident(next, exec, stream); });
};

constexpr auto destroy_graph = [](auto next, CUgraphExec exec) {
  attempt([&](Process& process) {
    process.twins().drop(exec);
    process.memory.ledger.note_graph(exec, 0);
    for (Client* client : process.clients()) client->profiler.forget({Kind::kGraph, exec});
  });
  return next(exec);
};

CUresult mirror(CUgraphExec exec, const auto& call,
                const std::function<void(GatedGraph&)>& change) {
  return while_resident([&] {
    const CUresult result = call();
    if (!result) attempt([&](Process& process) { process.twins().mirror(exec, change); });
    return result;
  });
}

constexpr auto update_graph = [](auto next, CUgraphExec exec, CUgraph graph, auto... report) {
  const auto update = [&] { return next(exec, graph, report...); };
  const CUresult result = mirror(exec, update, [&](GatedGraph& twin) { twin.update(graph); });
  if (!result) attempt([&](Process& process) { note_footprint(process, exec, graph); });
  return result;
};

constexpr auto update_node = [](auto next, CUgraphExec exec, CUgraphNode node, auto... change) {
  const auto update = [&] { return next(exec, node, change...); };
  return mirror(exec, update, [&](GatedGraph& twin) {
    driver().check(next(twin.exec(), twin.twin_of(node), change...), next.name);
  });
};

constexpr auto update_reshapable = [](auto next, CUgraphExec exec, CUgraphNode node, auto change) {
  const auto update = [&] { return next(exec, node, change); };
  return mirror(exec, update, [&](GatedGraph& twin) { twin.update(node, change); });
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
SLUICE_HOOK_BOTH(cuGraphUpload, _ptsz, upload_graph);
SLUICE_HOOK(cuGraphExecDestroy, destroy_graph);

// These look up the addresses that they are given.
SLUICE_HOOK(cuGraphAddMemcpyNode, resident);
SLUICE_HOOK(cuGraphAddMemsetNode, resident);
SLUICE_HOOK(cuGraphAddNode_v2, resident);
SLUICE_HOOK(cuGraphMemcpyNodeSetParams, resident);
SLUICE_HOOK(cuGraphMemsetNodeSetParams, resident);
SLUICE_HOOK(cuGraphNodeSetParams, resident);

SLUICE_HOOK(cuGraphExecUpdate_v2, update_graph);
SLUICE_HOOK_AS(cuGraphExecUpdate, FirstUpdate, update_graph);
SLUICE_HOOK(cuGraphExecKernelNodeSetParams_v2, update_reshapable);
SLUICE_HOOK_AS(cuGraphExecKernelNodeSetParams, FirstKernelUpdate, update_node);
SLUICE_HOOK(cuGraphExecNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecMemcpyNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecMemsetNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecHostNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecChildGraphNodeSetParams, update_reshapable);
SLUICE_HOOK(cuGraphExecBatchMemOpNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecEventRecordNodeSetEvent, update_node);
SLUICE_HOOK(cuGraphExecEventWaitNodeSetEvent, update_node);
SLUICE_HOOK(cuGraphExecExternalSemaphoresSignalNodeSetParams, update_node);
SLUICE_HOOK(cuGraphExecExternalSemaphoresWaitNodeSetParams, update_node);
SLUICE_HOOK(cuGraphNodeSetEnabled, update_node);

}  // namespace sluice::share
