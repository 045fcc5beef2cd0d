#include "share/graphs/gated_graph.h"

#include <unordered_set>

namespace sluice::share {
namespace {

struct Node {
  CUgraphNode handle = nullptr;
  std::vector<size_t> after;
  std::vector<size_t> before;
  std::vector<CUgraphEdgeData> edges;  // From each of `after`.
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
    nodes[target].edges.push_back(data[edge]);
  }
  return nodes;
}

KernelLaunch launch_of(const CUDA_KERNEL_NODE_PARAMS& kernel) {
  return {.function = kernel.func ? kernel.func : reinterpret_cast<CUfunction>(kernel.kern),
          .grid = {kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ},
          .block = {kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ},
          .shared_bytes = kernel.sharedMemBytes,
          .parameters = kernel.kernelParams,
          .extra = kernel.extra};
}

CUDA_KERNEL_NODE_PARAMS node_of(const KernelLaunch& launch) {
  const auto &grid = launch.grid, &block = launch.block;
  return {launch.function,     grid[0],          grid[1], grid[2], block[0], block[1], block[2],
          launch.shared_bytes, launch.parameters};
}

// Those of a kernel node's attributes that could keep it whole.
std::array<CUlaunchAttribute, 2> attributes_of(const Driver& driver, CUgraphNode node) {
  std::array<CUlaunchAttribute, 2> attributes{
      {{CU_LAUNCH_ATTRIBUTE_COOPERATIVE}, {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION}}};
  for (CUlaunchAttribute& one : attributes)
    driver.cuGraphKernelNodeGetAttribute(node, one.id, &one.value);
  return attributes;
}

// Decides whether to cut the node, and gives the demand of it or of a slice. Nothing for a node
// that never waits at a gate.
std::optional<Demand> plan_node(CUgraphNode node, GatedGraph::Step& step, Client& client,
                                const Context& context, bool cuts) {
  const Driver& driver = context.driver;
  CUgraphNodeType type{};
  driver.cuGraphNodeGetType.checked(node, &type);
  if (type == CU_GRAPH_NODE_TYPE_GRAPH) return Demand{};
  if (type == CU_GRAPH_NODE_TYPE_MEMCPY || type == CU_GRAPH_NODE_TYPE_MEMSET) {
    return Demand{.duration = timing::kSmallNode, .sm_share = 0};
  }
  if (type != CU_GRAPH_NODE_TYPE_KERNEL) return std::nullopt;

  CUDA_KERNEL_NODE_PARAMS kernel{};
  if (driver.cuGraphKernelNodeGetParams(node, &kernel) != CUDA_SUCCESS) return Demand{};
  KernelLaunch launch = launch_of(kernel);
  auto [demand, kind, is_settled, wave] = client.profiler.estimate(launch.operation(), nullptr);
  if (kind == Kind::kCollective) return std::nullopt;

  const Nanos slice = cuts ? client.slice_length(true) : 0ns;
  if (!gpu::is_worth_cutting(seconds(demand.duration), seconds(slice))) return demand;
  auto attributes = attributes_of(driver, node);
  launch.attributes = attributes;
  step.function = launch.function;
  step.cut = cut_grid(launch, demand.duration, wave, slice, client, context, true);
  if (step.cut.blocks)
    demand.duration = demand.duration * step.cut.blocks / launch.operation().blocks();
  return demand;
}

// Spaces gates along each chain as on a stream. Where branches join, spacing starts afresh.
std::vector<GatedGraph::Step> make_plan(const std::vector<Node>& nodes, Client& client,
                                        const Context& context, bool cuts) {
  std::vector<GatedGraph::Step> plan(nodes.size());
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
    if (const auto demand = plan_node(node.handle, plan[i], client, context, cuts)) {
      plan[i].slice_gate = classify(*demand, client.settings.sm_threshold);
      plan[i].gate =
          spacers[i].advance(plan[i].slice_gate, demand->duration, client.settings.gate_interval);
    }
    for (const size_t next : node.before) {
      if (--unmet[next] == 0) ready.push_back(next);
    }
  }
  return plan;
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
                       CUdeviceptr word, bool cuts)
    : context_(context), word_(word), graph_(clone(graph)) {
  for (CUgraphNode node : nodes_of(driver_, graph)) {
    driver_.cuGraphNodeFindInClone.checked(&twins_[node], node, graph_.get());
  }
  const std::vector<Node> nodes = topology_of(driver_, graph_.get());
  plan_ = make_plan(nodes, client, context, cuts);
  std::unordered_set<CUgraphNode> cut_nodes;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (plan_[i].cut.blocks) cut_nodes.insert(nodes[i].handle);
  }
  std::erase_if(twins_, [&](const auto& pair) { return cut_nodes.contains(pair.second); });
  gates_ = apply_plan(graph_.get());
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

bool GatedGraph::has_cuts() const {
  return std::ranges::any_of(plan_, [](const Step& step) { return step.cut.blocks > 0; });
}

// Gives the gates that it has added.
std::vector<std::pair<CUgraphNode, WorkClass>> GatedGraph::apply_plan(CUgraph graph) const {
  const std::vector<Node> nodes = topology_of(driver_, graph);
  if (nodes.size() != plan_.size()) fail<Error>("the graph's shape has changed");
  std::vector<std::pair<CUgraphNode, WorkClass>> gates;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const auto& [gate, cut, function, slice_gate] = plan_[i];
    if (!gate && !cut.blocks) continue;
    // What comes in front takes over the node's edges. A programmatic one joins only kernels, so it
    // becomes an ordinary one, which waits for more.
    CUgraphNode node = nodes[i].handle;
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
      gates.emplace_back(append(driver_.cuGraphAddBatchMemOpNode,
                                GateNode(context_.handle, word_, work).parameters),
                         work);
    };

    if (gate) append_gate(*gate);
    if (cut.blocks) {
      CUDA_KERNEL_NODE_PARAMS kernel{};
      driver_.cuGraphKernelNodeGetParams.checked(node, &kernel);
      KernelLaunch launch = launch_of(kernel);
      auto attributes = attributes_of(driver_, node);
      launch.attributes = attributes;
      if (launch.function != function || why_launch_stays_whole(launch))
        fail<Error>("a kernel that was cut has changed");
      launch.attributes = {};
      GridSlices slices(launch, *cut.entry->copy, cut.blocks);
      for (int64_t index = 0; index + 1 < slices.count(); ++index) {
        driver_.cuGraphKernelNodeCopyAttributes.checked(
            append(driver_.cuGraphAddKernelNode, node_of(slices.slice(index))), node);
        append_gate(slice_gate);
      }
      // The node itself is the last slice, and so keeps the edges that leave it.
      kernel = node_of(slices.slice(slices.count() - 1));
      driver_.cuGraphKernelNodeSetParams.checked(node, &kernel);
    }
    for (CUgraphNode source : last)
      driver_.cuGraphAddDependencies.checked(graph, &source, &node, nullptr, 1);
  }
  return gates;
}

void GatedGraph::update(CUgraph graph) {
  const Graph gated = clone(graph);
  apply_plan(gated.get());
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
