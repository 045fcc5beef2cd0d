#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace sluice::graph {

// Times, reports and switches off passes, in one place.
struct PassManager {
  std::vector<std::string> disabled;

  // For passes over other IRs too.
  bool enabled(std::string_view pass) const;
  void run(std::string_view pass, Graph& graph,
           const std::function<Graph(const Graph&)>& transform) const;
};

// What every back end wants first: the passes "simplify", "constant_folding", "cse" and "dce".
void clean_up(Graph& graph, const PassManager& passes = {});
// For back ends that generate loops: clean_up, then "fuse_elementwise".
void optimize(Graph& graph, const PassManager& passes = {});
// After optimize, where launches are dear and matmuls run on tensor cores: "merge_products",
// "align_products", "fold_strides" and "expose_activations".
void optimize_for_gpu(Graph& graph, const PassManager& passes = {}, bool any_result_rows = false);
// The names of all the passes above.
std::vector<std::string> pass_names();

}  // namespace sluice::graph
