#include "share/graphs/plan.h"

#include "support/log.h"

namespace sluice::share {
namespace {

class GraphPlanner {
 public:
  GraphPlanner(Client& client, const Context& context, bool reshapes)
      : client_(client), context_(context), reshapes_(reshapes) {}

  // Spaces gates along each chain as on a stream, from `spacer` on, and leaves that as it is at the
  // end. Where branches join, spacing starts afresh.
  GraphPlan plan(CUgraph graph, GateSpacer& spacer) const {
    const std::vector<GraphNode> nodes = topology_of(driver_, graph);
    GraphPlan plan(nodes.size());
    std::vector<GateSpacer> spacers(nodes.size());
    std::vector<size_t> unmet(nodes.size());
    std::vector<size_t> ready;
    for (size_t i = 0; i < nodes.size(); ++i) {
      unmet[i] = nodes[i].after.size();
      if (unmet[i] > 0) continue;
      ready.push_back(i);
      spacers[i] = spacer;
    }

    for (int ends = 0; !ready.empty();) {
      const size_t i = ready.back();
      ready.pop_back();
      const GraphNode& node = nodes[i];
      if (node.after.size() == 1) spacers[i] = spacers[node.after.front()];
      plan[i] = plan_node(node.handle, spacers[i]);
      if (node.before.empty()) spacer = ends++ == 0 ? spacers[i] : GateSpacer();
      for (const size_t next : node.before) {
        if (--unmet[next] == 0) ready.push_back(next);
      }
    }
    return plan;
  }

 private:
  NodePlan plan_node(CUgraphNode node, GateSpacer& spacer) const {
    NodePlan step;
    std::optional<Demand> demand;  // None for a node that never waits at a gate.
    CUgraphNodeType type{};
    driver_.cuGraphNodeGetType.checked(node, &type);
    if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
      demand = plan_kernel(node, step);
    } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY || type == CU_GRAPH_NODE_TYPE_MEMSET) {
      demand = Demand{.duration = timing::kSmallNode, .sm_share = 0};
    } else if (type == CU_GRAPH_NODE_TYPE_GRAPH && reshapes_) {
      step.child = plan(child_of(driver_, node), spacer);
    } else if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
      demand = Demand{};
    }
    if (!demand) return step;
    step.slice_gate = classify(*demand, client_.settings.sm_threshold);
    step.gate = spacer.advance(step.slice_gate, demand->duration, client_.settings.gate_interval);
    return step;
  }

  // Decides whether to cut it, and gives the demand of it or of a slice.
  std::optional<Demand> plan_kernel(CUgraphNode node, NodePlan& step) const {
    CUDA_KERNEL_NODE_PARAMS kernel{};
    if (driver_.cuGraphKernelNodeGetParams(node, &kernel) != CUDA_SUCCESS) return Demand{};
    KernelLaunch launch = launch_of(kernel);
    auto [demand, kind, is_settled, wave] = client_.profiler.estimate(launch.operation(), nullptr);
    if (kind == Kind::kCollective) return std::nullopt;

    const Nanos slice = reshapes_ ? client_.slice_length(true) : 0ns;
    const int64_t blocks = launch.operation().blocks();
    // A kernel that has only ever run in graphs, as XLA's do, has not been timed.
    const Nanos whole =
        demand.duration > 0ns ? demand.duration : blocks / wave * timing::kShortestWave;
    if (!gpu::is_worth_cutting(seconds(whole), seconds(slice))) return demand;
    auto attributes = attributes_of(driver_, node);
    launch.attributes = attributes;
    step.function = launch.function;
    step.cut = cut_grid(launch, whole, wave, slice, client_, context_, true);
    if (step.cut.blocks) {
      demand.duration = whole * step.cut.blocks / blocks;
    } else {
      log::debug("a graph's kernel of {} us runs whole: {}", whole / 1us,
                 step.cut.why_whole ? step.cut.why_whole : "it has no copy yet");
    }
    return demand;
  }

  Client& client_;
  const Context& context_;
  const Driver& driver_ = context_.driver;
  bool reshapes_;
};

}  // namespace

std::vector<CUgraphNode> nodes_of(const Driver& driver, CUgraph graph) {
  size_t count = 0;
  driver.cuGraphGetNodes.checked(graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) driver.cuGraphGetNodes.checked(graph, nodes.data(), &count);
  return nodes;
}

std::vector<GraphNode> topology_of(const Driver& driver, CUgraph graph) {
  std::vector<GraphNode> nodes;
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

CUgraph child_of(const Driver& driver, CUgraphNode node) {
  CUgraph child = nullptr;
  driver.cuGraphChildGraphNodeGetGraph.checked(node, &child);
  return child;
}

KernelLaunch launch_of(const CUDA_KERNEL_NODE_PARAMS& kernel) {
  return {.function = kernel.func ? kernel.func : reinterpret_cast<CUfunction>(kernel.kern),
          .grid = {kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ},
          .block = {kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ},
          .shared_bytes = kernel.sharedMemBytes,
          .parameters = kernel.kernelParams,
          .extra = kernel.extra};
}

std::array<CUlaunchAttribute, 2> attributes_of(const Driver& driver, CUgraphNode node) {
  std::array<CUlaunchAttribute, 2> attributes{
      {{CU_LAUNCH_ATTRIBUTE_COOPERATIVE}, {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION}}};
  for (CUlaunchAttribute& one : attributes)
    driver.cuGraphKernelNodeGetAttribute(node, one.id, &one.value);
  return attributes;
}

GraphPlan plan_graph(CUgraph graph, Client& client, const Context& context, bool reshapes) {
  GateSpacer spacer;
  return GraphPlanner(client, context, reshapes).plan(graph, spacer);
}

}  // namespace sluice::share
