#include "share/engine/gated_graph.h"

#include <algorithm>

#include "support/error.h"

namespace sluice::share {
namespace {

constexpr Nanos kSmallNode = 5us;

struct Node {
  CUgraphNode handle = nullptr;
  std::vector<size_t> after;
  std::vector<size_t> before;
  // A programmatic edge joins two kernels, and can't lead into or out of a gate.
  bool has_special_edge = false;
};

std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  size_t count = 0;
  SLUICE_CU_CHECK(cuGraphGetNodes, graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) SLUICE_CU_CHECK(cuGraphGetNodes, graph, nodes.data(), &count);
  return nodes;
}

std::vector<Node> topology_of(CUgraph graph) {
  std::vector<Node> nodes;
  std::unordered_map<CUgraphNode, size_t> index;
  for (CUgraphNode handle : nodes_of(graph)) {
    index[handle] = nodes.size();
    nodes.push_back({handle});
  }

  size_t count = 0;
  SLUICE_CU_CHECK(cuGraphGetEdges, graph, nullptr, nullptr, nullptr, &count);
  if (count == 0) return nodes;
  std::vector<CUgraphNode> from(count), to(count);
  std::vector<CUgraphEdgeData> data(count);
  SLUICE_CU_CHECK(cuGraphGetEdges, graph, from.data(), to.data(), data.data(), &count);
  for (size_t edge = 0; edge < count; ++edge) {
    const size_t source = index.at(from[edge]);
    const size_t target = index.at(to[edge]);
    nodes[source].before.push_back(target);
    nodes[target].after.push_back(source);
    nodes[target].has_special_edge |= data[edge].type || data[edge].from_port || data[edge].to_port;
  }
  return nodes;
}

// Nothing for a node that never waits at a gate.
std::optional<Demand> demand_of(CUgraphNode node, Client& client) {
  CUgraphNodeType type{};
  SLUICE_CU_CHECK(cuGraphNodeGetType, node, &type);
  if (type == CU_GRAPH_NODE_TYPE_GRAPH) return Demand{};
  if (type == CU_GRAPH_NODE_TYPE_MEMCPY || type == CU_GRAPH_NODE_TYPE_MEMSET) {
    return Demand{.duration = kSmallNode, .sm_share = 0};
  }
  if (type != CU_GRAPH_NODE_TYPE_KERNEL) return std::nullopt;

  CUDA_KERNEL_NODE_PARAMS kernel{};
  if (SLUICE_CU(cuGraphKernelNodeGetParams, node, &kernel) != CUDA_SUCCESS) return Demand{};
  const Work work{.handle = kernel.func ? static_cast<void*>(kernel.func) : kernel.kern,
                  .grid = {kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ},
                  .threads = kernel.blockDimX * kernel.blockDimY * kernel.blockDimZ,
                  .shared_bytes = kernel.sharedMemBytes};
  const Profile profile = client.profile_of(work, nullptr);
  if (profile.kind == Kind::kCollective) return std::nullopt;
  return profile.demand;
}

// Spaces gates along each chain as on a stream. Where branches join, spacing starts afresh.
std::vector<std::optional<WorkClass>> place_gates(const std::vector<Node>& nodes, Client& client) {
  std::vector<std::optional<WorkClass>> gates(nodes.size());
  std::vector<GateSpacer> spacers(nodes.size());
  std::vector<size_t> unmet(nodes.size());
  std::vector<size_t> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    unmet[i] = nodes[i].after.size();
    if (unmet[i] == 0) ready.push_back(i);
  }

  while (!ready.empty()) {
    const size_t i = ready.back();
    ready.pop_back();
    const Node& node = nodes[i];
    if (node.after.size() == 1) spacers[i] = spacers[node.after.front()];
    if (const auto demand = demand_of(node.handle, client)) {
      const WorkClass work = classify(*demand, client.settings().sm_threshold);
      gates[i] = spacers[i].advance(work, demand->duration, client.settings().gate_interval);
      if (gates[i] && node.has_special_edge) {
        gates[i].reset();
        spacers[i].restart();  // The next node gets the gate.
      }
    }
    for (const size_t next : node.before) {
      if (--unmet[next] == 0) ready.push_back(next);
    }
  }
  return gates;
}

void insert_gates(CUgraph graph, const std::vector<Node>& nodes,
                  const std::vector<std::optional<WorkClass>>& gates, CUcontext context,
                  CUdeviceptr word) {
  if (nodes.size() != gates.size()) fail<Error>("the graph's shape has changed");
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!gates[i]) continue;
    CUstreamBatchMemOpParams wait{};
    wait.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    wait.waitValue.address = word;
    wait.waitValue.value = *gates[i];
    wait.waitValue.flags = CU_STREAM_WAIT_VALUE_AND;
    const CUDA_BATCH_MEM_OP_NODE_PARAMS parameters{context, 1, &wait, 0};

    std::vector<CUgraphNode> sources;
    sources.reserve(nodes[i].after.size());
    for (const size_t source : nodes[i].after) sources.push_back(nodes[source].handle);
    for (CUgraphNode& source : sources) {
      SLUICE_CU_CHECK(cuGraphRemoveDependencies, graph, &source, &nodes[i].handle, nullptr, 1UL);
    }
    CUgraphNode gate = nullptr;
    SLUICE_CU_CHECK(cuGraphAddBatchMemOpNode, &gate, graph, sources.data(), sources.size(),
                    &parameters);
    SLUICE_CU_CHECK(cuGraphAddDependencies, graph, &gate, &nodes[i].handle, nullptr, 1UL);
  }
}

}  // namespace

GatedGraph::Graph GatedGraph::clone(CUgraph graph) {
  CUgraph copy = nullptr;
  SLUICE_CU_CHECK(cuGraphClone, &copy, graph);
  return Graph(copy);
}

GatedGraph::GatedGraph(CUgraph graph, cuuint64_t flags, Client& client, const Context& context,
                       CUdeviceptr gate)
    : context_(context.handle), gate_(gate), graph_(clone(graph)) {
  for (CUgraphNode node : nodes_of(graph)) {
    SLUICE_CU_CHECK(cuGraphNodeFindInClone, &twins_[node], node, graph_.get());
  }
  const std::vector<Node> nodes = topology_of(graph_.get());
  gates_ = place_gates(nodes, client);
  insert_gates(graph_.get(), nodes, gates_, context_, gate_);

  CUgraphExec exec = nullptr;
  SLUICE_CU_CHECK(cuGraphInstantiateWithFlags, &exec, graph_.get(), flags);
  exec_.reset(exec);
}

void GatedGraph::update(CUgraph graph) {
  const Graph gated = clone(graph);
  insert_gates(gated.get(), topology_of(gated.get()), gates_, context_, gate_);
  CUgraphExecUpdateResultInfo result{};
  SLUICE_CU_CHECK(cuGraphExecUpdate, exec(), gated.get(), &result);
}

}  // namespace sluice::share
