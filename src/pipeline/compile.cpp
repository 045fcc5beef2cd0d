#include "pipeline/compile.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <set>

#include "cpu/device.h"
#include "cuda/device.h"
#include "graph/contractions.h"
#include "graph/transform.h"
#include "loop/lowering.h"
#include "loop/print.h"
#include "loop/reuse.h"
#include "pipeline/matmul_trials.h"
#include "runtime/plan.h"
#include "support/error.h"
#include "support/output_folder.h"

namespace sluice {
namespace {

constexpr std::string_view kMaskPass = "causal_masks";  // The PyTorch front end runs it.
constexpr std::string_view kMatmulPass = "generate_matmuls";
constexpr std::string_view kAttentionPass = "generate_attention";
constexpr std::string_view kChannelsLastPass = "channels_last";
constexpr std::string_view kFusionPass = "fusion";
constexpr std::string_view kSplitPass = "split_reductions";
constexpr std::string_view kReusePass = "reuse_buffers";
constexpr std::string_view kOverlapPass = "dependent_launch";

graph::PassManager pass_manager(const std::vector<std::string>& disable) {
  const std::vector<std::string> known = compile_pass_names();
  for (const std::string& name : disable) {
    if (std::ranges::count(known, name) != 0) continue;
    fail("there is no pass '{}' to disable; the passes are {}", name, fmt::join(known, ", "));
  }
  return {disable};
}

graph::Graph signature_of(const graph::Graph& graph) {
  graph::Graph signature;
  for (const auto& [name, hint] : graph.symbols()) signature.add_symbol(name, hint);
  for (const graph::Value input : graph.inputs()) signature.add_input(input->name, input.type());
  return signature;
}

bool is_quantized_matrix(const graph::Node& node) {
  if (node.op != graph::Op::kDequantize || node.type.shape.size() != 2) return false;
  graph::Value codes = node.operands[0];
  while (is_view(codes->op)) codes = codes->operands[0];
  return codes->op == graph::Op::kConstant;
}

// The pipeline. `explanation` may be null.
loop::Schedule schedule_graph(graph::Graph graph, const CompileOptions& options,
                              Explanation* explanation) {
  const graph::PassManager passes = pass_manager(options.disable);
  const runtime::Library* library = options.environment.library.get();
  const loop::Target target = options.environment.device->target();
  const auto count = [&](const char* stage, size_t nodes) {
    if (explanation) explanation->node_counts.emplace_back(stage, nodes);
  };

  count("graph", graph.nodes().size());
  if (explanation) explanation->graph_before = to_string(graph);
  optimize(graph, passes);
  if (target.has_tensor_cores && options.matmuls != Matmuls::kLibrary) {
    MatmulTrials trials(options);
    passes.run(kMatmulPass, graph, [&](const graph::Graph& before) {
      return generate_matmuls(before, [&](const graph::Node& node) { return trials.wins(node); });
    });
    passes.run(kAttentionPass, graph, graph::generate_attention);
    clean_up(graph, passes);
  }
  if (target.is_gpu) optimize_for_gpu(graph, passes, library && library->writes_unaligned_rows());
  count("rewritten", graph.nodes().size());
  if (explanation) explanation->graph_after = to_string(graph);

  graph = decompose_untiled(std::move(graph), {.halves = target.has_tensor_cores || !target.is_gpu,
                                               .floats = !target.is_gpu,
                                               .lone_contractions = target.is_gpu});
  // A GPU keeps quantized weights narrow, so they are spelled out only after constants have folded.
  const auto stays_whole = [&](const graph::Node& node) {
    return loop::lowers_whole(node, library);
  };
  graph = decompose(graph, [&](const graph::Node& node) {
    return stays_whole(node) || (target.is_gpu && is_quantized_matrix(node));
  });
  clean_up(graph, passes);
  if (std::ranges::any_of(graph.nodes(), [](graph::Value x) { return is_quantized_matrix(*x); }))
    graph = decompose(graph, stays_whole);
  count("decomposed", graph.nodes().size());

  loop::GraphLowering lowering(
      graph, {target, library, options.lower_custom, passes.enabled(kChannelsLastPass)});
  loop::Schedule schedule = make_schedule(
      lowering.run(), {target, passes.enabled(kFusionPass), passes.enabled(kSplitPass)});
  if (target.is_gpu && passes.enabled(kReusePass)) loop::reuse_buffers(schedule);
  count("pre_fusion", schedule.program->operations.size());
  count("post_fusion", schedule.steps.size());
  schedule.signature = signature_of(graph);
  return schedule;
}

void describe_schedule(const loop::Schedule& schedule, const runtime::Device& device,
                       Explanation& explanation) {
  explanation.ir_pre_fusion = ir_before_fusion(*schedule.program);
  explanation.ir_post_fusion = ir_after_fusion(schedule);
  for (const loop::Refusal& refusal : schedule.refusals) {
    explanation.not_fused.push_back(to_string(refusal));
  }
  const std::vector<runtime::KernelCode> codes = generate_kernels(schedule, device);
  std::set<std::string> shown;
  for (const loop::Step& step : schedule.steps) {
    if (const auto* call = std::get_if<const loop::ExternCall*>(&step)) {
      auto& names = (*call)->is_fallback() ? explanation.fallbacks : explanation.library_calls;
      names.push_back((*call)->name());
      continue;
    }
    const auto& kernel = std::get<loop::Kernel>(step);
    const runtime::KernelCode& code = codes[explanation.kernels.size()];
    const auto [flops, bytes] = work_of(kernel, schedule.program->hints);
    std::vector<std::string> nodes;
    nodes.reserve(kernel.nodes.size());
    for (const loop::Buffer* node : kernel.nodes) nodes.push_back(node->name());
    explanation.kernels.push_back({code.name, code.source, std::move(nodes), flops, bytes});
    if (shown.insert(code.name).second) explanation.source += code.source + "\n";
  }
}

std::string summary_of(const Explanation& explanation) {
  std::string text;
  for (const auto& [stage, nodes] : explanation.node_counts) {
    text += fmt::format("{}: {} nodes\n", stage, nodes);
  }
  for (const Explanation::Kernel& kernel : explanation.kernels) {
    text += fmt::format("kernel {}: {} FLOPs, {} bytes\n", kernel.name, kernel.flops, kernel.bytes);
  }
  for (const std::string& name : explanation.library_calls) text += "library call " + name + "\n";
  for (const std::string& name : explanation.fallbacks) text += "fallback " + name + "\n";
  for (const std::string& reason : explanation.not_fused) text += "not fused: " + reason + "\n";
  return text;
}

void dump(const Explanation& explanation, const runtime::Device& device,
          const std::filesystem::path& root) {
  static std::atomic<int> graphs = 0;
  try {
    OutputFolder output(root / fmt::format("graph_{}_{}", getpid(), graphs++));
    output.add("graph_before.txt", explanation.graph_before);
    output.add("graph_after.txt", explanation.graph_after);
    output.add("ir_pre_fusion.txt", explanation.ir_pre_fusion);
    output.add("ir_post_fusion.txt", explanation.ir_post_fusion);
    output.add("summary.txt", summary_of(explanation));
    output.add(device.target().is_gpu ? "kernels.cu" : "kernels.cpp",
               device.prelude() + explanation.source);
    output.commit();
  } catch (const InputError& error) {
    fail("SLUICE_DUMP_DIR: {}", error.what());
  }
}

const char* dump_root() {
  const char* root = std::getenv("SLUICE_DUMP_DIR");
  return root && *root ? root : nullptr;
}

loop::Schedule schedule_and_explain(graph::Graph graph, const CompileOptions& options,
                                    Explanation& explanation) {
  loop::Schedule schedule = schedule_graph(std::move(graph), options, &explanation);
  describe_schedule(schedule, *options.environment.device, explanation);
  if (const char* root = dump_root()) dump(explanation, *options.environment.device, root);
  return schedule;
}

}  // namespace

Matmuls parse_matmuls(std::string_view name) {
  constexpr std::string_view kNames[] = {"library", "auto", "timed", "generated"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == std::end(kNames))
    fail("matmuls can't be '{}'; the choices are {}", name, fmt::join(kNames, ", "));
  return static_cast<Matmuls>(found - kNames);
}

Matmuls default_matmuls() try {
  const char* name = std::getenv("SLUICE_MATMULS");
  return name && *name ? parse_matmuls(name) : Matmuls::kAuto;
} catch (const InputError& error) {
  fail("SLUICE_MATMULS: {}", error.what());
}

std::shared_ptr<runtime::Device> open_device(std::string_view kind, int index) {
  if (kind == "cpu") return cpu::open_device();
  if (kind == "cuda") return cuda::open_device(index);
  fail<UnsupportedError>("there is no device '{}': Sluice compiles for cpu and cuda", kind);
}

loop::Schedule compile_to_schedule(graph::Graph graph, const CompileOptions& options) {
  Explanation explanation;
  return dump_root() ? schedule_and_explain(std::move(graph), options, explanation)
                     : schedule_graph(std::move(graph), options, nullptr);
}

std::unique_ptr<runtime::Executable> compile(graph::Graph graph, const CompileOptions& options) {
  loop::Schedule schedule = compile_to_schedule(std::move(graph), options);
  runtime::Environment environment = options.environment;
  environment.overlap_launches &= pass_manager(options.disable).enabled(kOverlapPass);
  return std::make_unique<runtime::Executable>(std::move(schedule), std::move(environment));
}

Explanation explain(graph::Graph graph, const CompileOptions& options) {
  Explanation explanation;
  schedule_and_explain(std::move(graph), options, explanation);
  return explanation;
}

std::vector<std::string> compile_pass_names() {
  std::vector<std::string> names = graph::pass_names();
  for (const std::string_view own : {kMaskPass, kMatmulPass, kAttentionPass, kChannelsLastPass,
                                     kFusionPass, kSplitPass, kReusePass, kOverlapPass}) {
    names.emplace_back(own);
  }
  return names;
}

}  // namespace sluice
