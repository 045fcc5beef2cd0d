#include "graph/pass_manager.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "graph/transform.h"
#include "support/log.h"

namespace sluice::graph {
namespace {

struct NamedPass {
  std::string_view name;
  std::function<Graph(const Graph&)> transform;
};

const NamedPass kCleanUpPasses[] = {
    {"simplify", simplify},
    {"constant_folding", [](const Graph& graph) { return fold_constants(graph); }},
    {"cse", eliminate_common_subexpressions},
    {"dce", eliminate_dead_code},
};

const NamedPass kLoopPasses[] = {
    {"fuse_elementwise", fuse_elementwise},
};

// Users disable passes by name, so the first two keep the names under which they were released.
std::array<NamedPass, 4> gpu_passes(bool any_result_rows) {
  return {{
      {"merge_products", merge_matmuls},
      {"align_products", [=](const Graph& graph) { return align_matmuls(graph, any_result_rows); }},
      {"fold_strides", fold_strides},
      {"expose_activations", expose_activations},
  }};
}

}  // namespace

bool PassManager::enabled(std::string_view pass) const {
  return std::ranges::find(disabled, pass) == disabled.end();
}

void PassManager::run(std::string_view pass, Graph& graph,
                      const std::function<Graph(const Graph&)>& transform) const {
  if (!enabled(pass)) return;
  const auto start = std::chrono::steady_clock::now();
  const size_t before = graph.nodes().size();
  graph = transform(graph);
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  log::debug("{}: {} nodes to {} in {:.1f} ms", pass, before, graph.nodes().size(), time.count());
}

void clean_up(Graph& graph, const PassManager& passes) {
  for (const NamedPass& pass : kCleanUpPasses) passes.run(pass.name, graph, pass.transform);
}

void optimize(Graph& graph, const PassManager& passes) {
  clean_up(graph, passes);
  for (const NamedPass& pass : kLoopPasses) passes.run(pass.name, graph, pass.transform);
}

void optimize_for_gpu(Graph& graph, const PassManager& passes, bool any_result_rows) {
  for (const NamedPass& pass : gpu_passes(any_result_rows)) {
    passes.run(pass.name, graph, pass.transform);
  }
}

std::vector<std::string> pass_names() {
  std::vector<std::string> names;
  for (const NamedPass& pass : kCleanUpPasses) names.emplace_back(pass.name);
  for (const NamedPass& pass : kLoopPasses) names.emplace_back(pass.name);
  for (const NamedPass& pass : gpu_passes(false)) names.emplace_back(pass.name);
  return names;
}

}  // namespace sluice::graph
