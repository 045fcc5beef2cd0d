#include "pipeline/npu_host.h"

#include "graph/interpreter.h"
#include "onnx/importer.h"
#include "support/error.h"

namespace sluice::npu {

cmdq::NamedTensors run_model(const cmdq::Program& program, cmdq::Machine& machine,
                             const cmdq::NamedTensors& inputs) {
  cmdq::NamedTensors known = machine.run(inputs);
  if (!program.epilogue) return known;
  known.insert(inputs.begin(), inputs.end());
  const auto find = [&](const std::string& name) -> const Tensor& {
    if (!known.contains(name)) fail("neither the queue nor host.onnx gives '{}'", name);
    return known.at(name);
  };

  // With its inputs as constants, every shape is known while it is imported.
  const onnx::Model model = onnx::parse_model(program.epilogue->model);
  onnx::Bindings bindings;
  for (const onnx::Port& port : model.inputs) bindings.constants[port.name] = find(port.name);
  const std::vector<Tensor> results = graph::interpret(onnx::import_graph(model, bindings), {});
  for (size_t i = 0; i < results.size(); ++i) known[model.body.outputs[i]] = results[i].clone();

  cmdq::NamedTensors outputs;
  for (const std::string& name : program.epilogue->outputs) outputs[name] = find(name);
  return outputs;
}

}  // namespace sluice::npu
