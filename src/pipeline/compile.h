#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "graph/pass_manager.h"
#include "runtime/executable.h"

namespace sluice::loop {
class GraphLowering;
class TensorBox;
}  // namespace sluice::loop

namespace sluice {

// "cpu" or "cuda". An Error if this build or this machine lacks it. Opening a CUDA device makes its
// primary context current on the calling thread, as each run does.
std::shared_ptr<runtime::Device> open_device(std::string_view kind, int index = 0);

// Who runs a GPU's matmuls of halves. Unless it is the library, small attention is generated too.
enum class Matmuls : uint8_t {
  kLibrary,
  kAuto,   // By their shapes alone, so that the bits depend on no timing.
  kTimed,  // Whichever of the two is quicker at each shape.
  kGenerated,
};
// From "library", "auto", "timed" or "generated".
Matmuls parse_matmuls(std::string_view name);
// SLUICE_MATMULS, or else kAuto.
Matmuls default_matmuls();

struct CompileOptions {
  runtime::Environment environment;
  std::vector<std::string> disable;  // Names of passes.
  // Lowers a Custom node, given its operands.
  std::function<loop::TensorBox(loop::GraphLowering&, const graph::Node&,
                                std::span<const loop::TensorBox>)>
      lower_custom;
  Matmuls matmuls = default_matmuls();
  runtime::Stream stream = nullptr;  // For timing. The library's routines must enqueue on it too.
};

// What the compiler did with a graph.
struct Explanation {
  struct Kernel {
    std::string name;
    std::string source;
    std::vector<std::string> nodes;  // Of the loop IR, which were fused into it.
    int64_t flops = 0;               // Both for the symbols' hints.
    int64_t bytes = 0;
  };

  std::string graph_before, graph_after;  // The rewrites.
  std::string ir_pre_fusion, ir_post_fusion;
  std::string source;
  std::vector<Kernel> kernels;  // One for each launch, in order.
  std::vector<std::string> library_calls, fallbacks;
  std::vector<std::pair<std::string, int>> node_counts;  // By stage, in order.
  std::vector<std::string> not_fused;                    // Why two neighbours stayed apart.
};

// Rewrites, lowers, fuses, generates code and builds it. With SLUICE_DUMP_DIR set, it writes the
// explanation to a new folder there.
std::unique_ptr<runtime::Executable> compile(graph::Graph graph, const CompileOptions& options);

// The same up to the schedule, from which code is generated.
loop::Schedule compile_to_schedule(graph::Graph graph, const CompileOptions& options);

// What compile() does. Nothing is built.
Explanation explain(graph::Graph graph, const CompileOptions& options);

// What `disable` may name.
std::vector<std::string> compile_pass_names();

}  // namespace sluice
