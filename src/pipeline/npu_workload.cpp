#include "pipeline/npu_workload.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "npu/import/legalize.h"
#include "npu/ir_builder.h"
#include "npu/quantize/samples.h"
#include "onnx/importer.h"
#include "onnx/input_shapes.h"
#include "onnx/split.h"
#include "pipeline/npu_decoder.h"
#include "stablehlo/reader.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::npu {
namespace {

onnx::Model model_of(const Source& source) {
  if (source.is_in_memory()) return onnx::parse_model(source.text());
  if (stablehlo::is_mlir(source.text()))
    return onnx::parse_model(stablehlo::as_onnx(source.text()));
  return onnx::load_model(source.text());
}

// One number fills its input, if the other inputs and the flags say how large that is.
onnx::Bindings bindings_of(const onnx::Model& model, const CompileOptions& options) {
  onnx::Bindings bindings{options.shapes, options.dims, options.constants};
  onnx::Bindings unfilled = bindings;
  std::erase_if(unfilled.constants, [&](const auto& entry) {
    const auto is_it = [&](const onnx::Port& port) { return port.name == entry.first; };
    return entry.second.numel() == 1 && std::ranges::any_of(model.inputs, is_it);
  });
  for (const onnx::BoundInput& input : onnx::bind_inputs(model, unfilled)) {
    const std::string& name = input.port->name;
    if (!bindings.constants.contains(name) || unfilled.constants.contains(name)) continue;
    const Tensor one = bindings.constants.at(name).reshape({1});
    bindings.constants[name] = take_samples(one, 0, checked_numel(input.shape), input.shape);
  }
  return bindings;
}

std::string describe_step(std::string_view op, std::string_view node) {
  return fmt::format("{} (node '{}')", op, node);
}

// Adds to `host_steps` the nodes from which on the host takes over.
Workload import_workload(const onnx::Model& model, const CompileOptions& options,
                         std::vector<std::string>& host_steps) {
  const onnx::Bindings bindings = bindings_of(model, options);
  try {
    return {.graph = legalize(onnx::import_graph(model, bindings))};
  } catch (const onnx::ValuesNeeded&) {
    onnx::SplitModel split = onnx::split_at_dynamic_shapes(model, bindings);
    Workload workload{.graph = legalize(onnx::import_graph(split.head, bindings))};
    if (split.tail.empty()) return workload;
    workload.epilogue = {std::move(split.tail), model.body.outputs};
    workload.epilogue_inputs = std::move(split.tail_inputs);
    for (const onnx::NodeDef* node : split.causes)
      host_steps.push_back(describe_step(node->op, node->name));
    host_steps.back() += " and what follows, whose shapes depend on the data";
    return workload;
  }
}

void announce_host_steps(const onnx::Model& model, const graph::Graph& graph, bool allowed,
                         const std::vector<std::string>& last_steps) {
  constexpr size_t kMostListed = 20;
  std::map<std::string_view, std::string_view> ops;
  for (const onnx::NodeDef& node : model.body.nodes) ops.emplace(node.name, node.op);
  std::vector<std::string> steps;
  for (const graph::Value node : host_nodes(graph)) {
    const std::string step = describe_step(
        ops.contains(node->name) ? ops.at(node->name) : format_as(node->op), node->name);
    if (steps.empty() || steps.back() != step) steps.push_back(step);
  }
  steps.insert(steps.end(), last_steps.begin(), last_steps.end());
  if (steps.empty()) return;
  if (!allowed) fail<UnsupportedError>("the NPU can't run {}", fmt::join(steps, ", "));
  if (steps.size() > kMostListed) {
    steps[kMostListed] =
        fmt::format("and {} more, which --no-host lists", steps.size() - kMostListed);
    steps.resize(kMostListed + 1);
  }
  log::warn("the NPU has no command for these, so the host runs them: {}", fmt::join(steps, ", "));
}

}  // namespace

Workload load_workload(const Source& source, const CompileOptions& options,
                       bool for_narrow_weights) {
  const Calibration::Options calibrating{parse_range_method(options.calibration_method),
                                         for_narrow_weights};
  const onnx::Model model = model_of(source);
  std::string name =
      source.is_in_memory() ? "model" : std::filesystem::path(source.text()).stem().string();
  for (const auto& entry : options.calibration) model.input(entry.first);
  for (const auto& entry : options.shapes) model.input(entry.first);

  if (auto decoder = load_decoder(model, name, options, calibrating)) {
    announce_host_steps(model, decoder->graph, options.host, {});
    return std::move(*decoder);
  }
  if (options.context || options.prefill) {
    fail(
        "--context and --prefill are for decoders, and this model has no past keys and values "
        "among its inputs");
  }
  std::vector<std::string> last_steps;
  Workload workload = import_workload(model, options, last_steps);
  workload.name = std::move(name);
  announce_host_steps(model, workload.graph, options.host, last_steps);
  workload.calibration = calibrate(workload.graph, options.calibration, calibrating);
  return workload;
}

Effort effort_of(const CompileOptions& options) {
  if (options.optimization < 0 || options.optimization > 2)
    fail("-O takes 0, 1 or 2, not {}", options.optimization);
  if (!(options.search_seconds > 0 && options.search_seconds <= 86400)) {
    fail("a search takes more than 0 and at most 86400 seconds, not {}", options.search_seconds);
  }
  if (options.min_cosine && !(*options.min_cosine > 0 && *options.min_cosine < 1))
    fail("--min-cosine lies between 0 and 1, not {}", *options.min_cosine);
  if (options.min_cosine && options.calibration.empty())
    fail("--min-cosine measures on the calibration data: give --calibrate NAME=samples.npy");
  return {options.optimization, options.seed, options.search_seconds, options.profile};
}

}  // namespace sluice::npu
