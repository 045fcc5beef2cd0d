#include "share/graphs/gated_graph.h"

namespace sluice::share {
namespace {

struct Node {
  CUgraphNode handle = nullptr;
  std::vector<size_t> after;
  std::vector<size_t> before;
  // A programmatic edge joins two kernels, and can't lead into or out of a gate.
  bool has_special_edge = false;
};

std::vector<CUgraphNode> nodes_of(const Driver& driver, CUgraph graph) {
  size_t count = 0;
  driver.cuGraphGetNodes.checked(graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) driver.cuGraphGetNodes.checked(graph, nodes.data(), &count);
  return nodes;
}

std::vector<Node> topology_of(const Driver& driver, CUgraph graph) {
  std::vector<Node> nodes;
  std::unordered_map<CUgraphNode, size_t> index;
  for (CUgraphNode handle : nodes_of(driver, graph)) {
    index[handle] = nodes.size();
    nodes.push_back({handle});
  }

  size_t count = 0;
  driver.cuGraphGetEdges.checked(graph, nullptr, nullptr, nullptr, &count);
  if (count == 0) return nodes;
  std::vector<CUgraphNode> from(count), to(count);
  std::vector<CUgraphEdgeData> data(count);
  driver.cuGraphGetEdges.checked(graph, from.data(), to.data(), data.data(), &count);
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
  const Driver& driver = client.environment.driver;
  CUgraphNodeType type{};
  driver.cuGraphNodeGetType.checked(node, &type);
  if (type == CU_GRAPH_NODE_TYPE_GRAPH) return Demand{};
  if (type == CU_GRAPH_NODE_TYPE_MEMCPY || type == CU_GRAPH_NODE_TYPE_MEMSET) {
    return Demand{.duration = timing::kSmallNode, .sm_share = 0};
  }
  if (type != CU_GRAPH_NODE_TYPE_KERNEL) return std::nullopt;

  CUDA_KERNEL_NODE_PARAMS kernel{};
  if (driver.cuGraphKernelNodeGetParams(node, &kernel) != CUDA_SUCCESS) return Demand{};
  const KernelLaunch launch{kernel.func ? kernel.func : reinterpret_cast<CUfunction>(kernel.kern),
                            {kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ},
                            {kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ},
                            kernel.sharedMemBytes};
  const Profiler::Estimate estimate = client.profiler.estimate(launch.operation(), nullptr);
  if (estimate.kind == Kind::kCollective) return std::nullopt;
  return estimate.demand;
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
      const WorkClass work = classify(*demand, client.settings.sm_threshold);
      gates[i] = spacers[i].advance(work, demand->duration, client.settings.gate_interval);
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
                       CUdeviceptr word)
    : context_(context), word_(word), graph_(clone(graph)) {
  for (CUgraphNode node : nodes_of(driver_, graph)) {
    driver_.cuGraphNodeFindInClone.checked(&twins_[node], node, graph_.get());
  }
  plan_ = place_gates(topology_of(driver_, graph_.get()), client);
  gates_ = insert_gates(graph_.get());
  for (const auto& [node, work] : gates_) classes_ |= work;

  CUgraphExec exec = nullptr;
  driver_.cuGraphInstantiateWithFlags.checked(&exec, graph_.get(), flags);
  exec_.reset(exec);
}

GatedGraph::Graph GatedGraph::clone(CUgraph graph) const {
  CUgraph copy = nullptr;
  driver_.cuGraphClone.checked(&copy, graph);
  return {copy, {&context_}};
}

std::vector<std::pair<CUgraphNode, WorkClass>> GatedGraph::insert_gates(CUgraph graph) const {
  const std::vector<Node> nodes = topology_of(driver_, graph);
  if (nodes.size() != plan_.size()) fail<Error>("the graph's shape has changed");
  std::vector<std::pair<CUgraphNode, WorkClass>> gates;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!plan_[i]) continue;
    std::vector<CUgraphNode> sources;
    for (const size_t source : nodes[i].after) {
      sources.push_back(nodes[source].handle);
      driver_.cuGraphRemoveDependencies.checked(graph, &sources.back(), &nodes[i].handle, nullptr,
                                                1);
    }
    CUgraphNode& gate = gates.emplace_back(nullptr, *plan_[i]).first;
    const GateNode wait(context_.handle, word_, *plan_[i]);
    driver_.cuGraphAddBatchMemOpNode.checked(&gate, graph, sources.data(), sources.size(),
                                             &wait.parameters);
    driver_.cuGraphAddDependencies.checked(graph, &gate, &nodes[i].handle, nullptr, 1);
  }
  return gates;
}

void GatedGraph::update(CUgraph graph) {
  const Graph gated = clone(graph);
  insert_gates(gated.get());
  CUgraphExecUpdateResultInfo result{};
  driver_.cuGraphExecUpdate.checked(exec(), gated.get(), &result);
}

void GatedGraph::wait_on(CUdeviceptr word) {
  if (std::exchange(word_, word) == word) return;
  for (const auto& [node, work] : gates_) {
    const GateNode wait(context_.handle, word, work);
    driver_.cuGraphExecBatchMemOpNodeSetParams.checked(exec(), node, &wait.parameters);
  }
}

}  // namespace sluice::share
