#include "pipeline/npu_workload.h"

#include <algorithm>

#include "npu/import/legalize.h"
#include "npu/quantize/samples.h"
#include "onnx/importer.h"
#include "onnx/input_shapes.h"
#include "pipeline/npu_decoder.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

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

}  // namespace

Workload load_workload(const Source& source, const CompileOptions& options) {
  const onnx::Model model =
      source.is_in_memory() ? onnx::parse_model(source.text()) : onnx::load_model(source.text());
  std::string name =
      source.is_in_memory() ? "model" : std::filesystem::path(source.text()).stem().string();
  for (const auto& entry : options.calibration) model.input(entry.first);
  for (const auto& entry : options.shapes) model.input(entry.first);

  if (auto decoder = load_decoder(model, name, options)) return std::move(*decoder);
  if (options.context || options.prefill) {
    fail(
        "--context and --prefill are for decoders, and this model has no past keys and values "
        "among its inputs");
  }
  Workload workload{.name = std::move(name),
                    .graph = legalize(onnx::import_graph(model, bindings_of(model, options)))};
  workload.calibration = calibrate(workload.graph, options.calibration);
  return workload;
}

Effort effort_of(const CompileOptions& options) {
  if (options.optimization < 0 || options.optimization > 2)
    fail("-O takes 0, 1 or 2, not {}", options.optimization);
  if (!(options.search_seconds > 0 && options.search_seconds <= 86400)) {
    fail("a search takes more than 0 and at most 86400 seconds, not {}", options.search_seconds);
  }
  return {options.optimization, options.seed, options.search_seconds, options.profile};
}

}  // namespace sluice::npu
